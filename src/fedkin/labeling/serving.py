"""The page's web server. Only a browser on this machine, at the printed address, gets an answer.

Other users of the machine lack the token. Another web site can neither read an answer nor act,
since a request must name this host, and any origin must be the page's own.
"""

import hmac
import json
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

from pydantic import ValidationError

from fedkin.core.settings import Settings
from fedkin.core.state import Values
from fedkin.errors import InputError, needing_extra
from fedkin.labeling.examples import as_png
from fedkin.labeling.labels import claimed
from fedkin.labeling.review import Outdated, Review
from fedkin.report.text import as_csv
from fedkin.runs.opening import OwnModel, PathLike

with needing_extra("review", "The labeling page"):
    from starlette.applications import Starlette
    from starlette.concurrency import run_in_threadpool
    from starlette.middleware import Middleware
    from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
    from starlette.requests import Request
    from starlette.responses import PlainTextResponse, Response
    from starlette.routing import Route

    from fedkin.core.listening import listening

LOOPBACK = "127.0.0.1"
HOSTS = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
"""With any port, since a tunnel may lead here from another."""
LARGEST_REQUEST, THUMBNAIL = 1 << 16, 160
POLICY = "default-src 'none'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
HEADERS = {
    "Content-Security-Policy": f"{POLICY}; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
# A run folder may come from anyone, so its report runs nothing.
FOR_A_REPORT = f"{POLICY}; sandbox; img-src data:; style-src 'unsafe-inline'"


@contextmanager
def serving(
    run: PathLike, data: Path, site: str | None, port: int, model: OwnModel = None
) -> Iterator[tuple[str, Review]]:
    """Yields the page's address, and the review whose `work` some thread must do."""
    token = secrets.token_urlsafe(24)
    with claimed(data) as file:
        own = Review(Path(run).expanduser(), data, site, model, file)
        with listening(_application(own, token), LOOPBACK, port) as port:
            yield f"http://{LOOPBACK}:{port}/?token={token}", own


class Step(Settings):
    """What a page sends: perhaps something to do, and what it wants to show next."""

    action: str = "look"
    key: str | None = None
    label: str | None = None
    seen: str | None = None
    """The example's label, or for an undo the last step, as the page knows it."""
    view: str = "label"
    name: str | None = None
    """The class to hunt for, or whose mistakes to check."""


def _answer(review: Review, step: Step) -> Values:
    """Does the step, and returns all that the page then needs, so that a key costs one exchange."""
    shown, error = step.key if step.action == "look" else None, None
    try:
        if step.action in ("label", "skip"):
            label = (step.label or "") if step.action == "label" else None
            review.give(step.key or "", label, step.seen)
        elif step.action == "undo":
            shown = review.undo(step.seen or "")
        elif step.action == "unskip":
            review.forget_skips()
        elif step.action != "look":
            raise InputError("There is no such action.")
        card = review.card(shown) if shown else None
    except Outdated as outdated:
        card, error = None, str(outdated)
    listed = review.to_check(step.name) if step.view == "check" else []
    if card is None and step.view == "label":
        card = review.to_label(step.name)
    elif card is None and listed:
        card = review.card(listed[0]["key"])
    return {"card": card, "listed": listed, "error": error, "status": review.status()}


def _application(review: Review, token: str) -> Starlette:
    async def guard(request: Request, answer: RequestResponseEndpoint) -> Response:
        host, given = request.headers.get("host", ""), request.query_params.get("token", "")
        is_local = HOSTS.fullmatch(host) and request.headers.get("origin") in (
            None,
            f"http://{host}",
        )
        if not (is_local and hmac.compare_digest(given.encode(), token.encode())):
            response: Response = PlainTextResponse("Open the address that fedkin printed.", 403)
        else:
            try:
                response = await answer(request)
            except (InputError, ValidationError) as error:
                response = PlainTextResponse(str(error).encode(errors="replace"), 400)
        for name, value in HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    def file(name: str, kind: str) -> Callable[[Request], Response]:
        text = (resources.files(__package__) / "page" / name).read_text(encoding="utf-8")
        return lambda _: Response(text.replace("$TOKEN", token), media_type=kind)

    async def step(request: Request) -> Response:
        length = request.headers.get("content-length", "")
        if not length.isdecimal() or int(length) > LARGEST_REQUEST:
            raise InputError("That is too long.")
        asked = Step.model_validate_json(await request.body())
        return _json(await run_in_threadpool(_answer, review, asked))

    def train(_: Request) -> Response:
        review.train()
        return _json(review.status())

    def picture(request: Request) -> Response:
        (pool, at), kind = review.example(request.path_params["key"]), request.path_params["kind"]
        if kind == "heat":
            image = pool.advisor.heat_map(pool.examples, at)
        else:
            image = pool.examples.image(at)
        if kind == "small":
            image.thumbnail((THUMBNAIL, THUMBNAIL))
        return Response(as_png(image), media_type="image/png")

    def report(_: Request) -> Response:
        if not review.report.exists():
            raise InputError("This run has no report. `fedkin report` writes one.")
        headers = {"Content-Security-Policy": FOR_A_REPORT}
        return Response(review.report.read_bytes(), headers=headers, media_type="text/html")

    def table(_: Request) -> Response:
        content = as_csv(["item", "label"], review.rows()).encode("utf-8-sig", "surrogateescape")
        return Response(content, media_type="text/csv")

    routes = [
        Route("/", file("page.html", "text/html")),
        Route("/page.css", file("page.css", "text/css")),
        Route("/page.js", file("page.js", "text/javascript")),
        Route("/status", lambda _: _json(review.status())),
        Route("/step", step, methods=["POST"]),
        Route("/train", train, methods=["POST"]),
        Route("/examples/{key}/{kind}.png", picture),
        Route("/report", report),
        Route("/labels.csv", table),
    ]
    return Starlette(routes=routes, middleware=[Middleware(BaseHTTPMiddleware, guard)])


def _json(content: Values) -> Response:
    """In ASCII, since a file's name need not be valid UTF-8."""
    return Response(json.dumps(content), media_type="application/json")
