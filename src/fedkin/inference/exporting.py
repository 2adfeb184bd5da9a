"""A site's model as files that run without fedkin."""

import contextlib
import copy
import io
import logging
import tempfile
import warnings
from dataclasses import replace
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedkin.core.state import Values
from fedkin.data.modalities.tables import Tables
from fedkin.errors import InputError, RunError, needing_extra
from fedkin.inference import text_export
from fedkin.inference.decisions import Decisions, offsets_of, require_a_choice
from fedkin.inference.mappers import Mapper, mapper_of, scale_of
from fedkin.runs.metadata import ModelMetadata
from fedkin.runs.opening import OwnModel, PathLike, classifier, open_site
from fedkin.runs.result import Result
from fedkin.scoring.correction import Correction
from fedkin.store import files
from fedkin.tasks import TASKS

MODEL, HEAT_MAPS, OVERLAYS = "model.onnx", "heatmaps.onnx", "overlays.py"
OTHERS = ("model.safetensors", "predict.py", "preprocessing.json")
AT_TIMES = (HEAT_MAPS, OVERLAYS, f"{MODEL}.data", f"{HEAT_MAPS}.data", *text_export.FILES)
"""For images or texts; and the weights of a large model, since one ONNX file holds at most 2 GB."""


class _Exported(nn.Module):
    """Gives probabilities, or without ``decisions`` the outputs, and then any heat maps."""

    def __init__(
        self, model: nn.Module, decisions: Decisions | None, correction: Correction | None
    ) -> None:
        super().__init__()
        self.model = model
        self.decisions = decisions
        self.correction = correction

    def forward(self, inputs: Tensor, covariates: Tensor | None = None) -> tuple[Tensor, ...]:
        found = self.model(inputs)
        outputs, *maps = found if isinstance(self.model, Mapper) else (found,)
        if self.correction:
            outputs = self.correction(outputs, covariates)
        return self.decisions.probabilities(outputs) if self.decisions else outputs, *maps


def export(
    run: PathLike | Result, out: PathLike, *, site: str | None = None, model: OwnModel = None
) -> None:
    """Writes a model as ``fedkin export`` does. ``site`` and ``model`` are as for `predict`.

    >>> import fedkin, os
    >>> sites = fedkin.split(fedkin.load("digits"), sites=3)
    >>> result = fedkin.train(fedkin.FedAvg(), sites, model="linear", rounds=10, out="run")
    >>> fedkin.export("run", "exported", site="site-00")
    >>> print(*sorted(os.listdir("exported")))
    heatmaps.onnx model.onnx model.safetensors overlays.py predict.py preprocessing.json
    """
    with needing_extra("onnx", "Exporting"):
        import onnxscript  # noqa: F401 - torch's exporter needs it
    result, site = open_site(run, site, model)
    require_a_choice(result, site)
    module, metadata, folder = (
        classifier(result, site).float(),
        result._run.metadata,
        Path(out).expanduser(),
    )
    _refuse_to_overwrite(folder)
    if "privacy" in result.report:
        logging.getLogger("fedkin").warning(
            "An exported model is not private for its own site's records."
        )
    task = TASKS[metadata.spec.options.task]
    found = offsets_of(result, site)
    offsets = [0.0] * len(metadata.classes) if found is None else found.tolist()
    about = _description(metadata, site) | {"offsets": offsets}
    decisions = Decisions.for_site(result, site) if task.names_classes else None
    about["thresholds"] = list(decisions.thresholds.values()) if decisions else []
    names = ["probabilities" if decisions else "outputs"]
    mapper = mapper_of(module, metadata.shape, task) if metadata.spec.size else None
    if mapper:
        names.append("heatmaps")
        about["heatmaps"] = scale_of(mapper, task)._asdict()
    tensors = {name: tensor.clone().contiguous() for name, tensor in module.state_dict().items()}
    own = package_files(__package__)
    beside = {OVERLAYS: (own / OVERLAYS).read_bytes()} if mapper else {}
    example: tuple[Any, Any] = torch.zeros(2, *metadata.shape), {0: torch.export.Dim("examples")}
    if tokens := text_export.OnTokens.put_into(module):
        example, beside, about = tokens.example(), tokens.files(), about | tokens.described()
    examples = {"inputs": example}
    if correction := result._run.corrections.get(site):
        correction = copy.deepcopy(correction).float()
        features = torch.zeros(1 if tokens else 2, correction.columns.features)
        examples["covariates"] = features, None if tokens else example[1]
        tensors |= {f"covariates.{name}": own for name, own in correction.state_dict().items()}
        about |= Tables().exported(replace(metadata.spec, columns=correction.columns))
    program = _as_onnx(_Exported(mapper or module, decisions, correction), examples, names)
    contents = (
        safetensors.torch.save(tensors, {"fedkin_format": str(files.FORMAT)}),
        (own / "standalone.py").read_bytes(),
        files.json_bytes(about),
    )
    with files.writing(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _save_privately(program, folder)
    for name, content in (*zip(OTHERS, contents, strict=True), *beside.items()):
        files.replace_privately(folder / name, content)


def _save_privately(program: torch.onnx.ONNXProgram, folder: Path) -> None:
    """Heat maps get a file of their own, since onnxruntime computes every output of a graph."""
    from onnxscript.optimizer import remove_unused_nodes

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        if len(program.model.graph.outputs) > 1:
            program.save(Path(scratch, HEAT_MAPS))
            program.model.graph.outputs.pop()
            remove_unused_nodes(program.model)
        program.save(Path(scratch, MODEL))
        for name in AT_TIMES:
            (folder / name).unlink(missing_ok=True)  # an earlier export's
        for path in list(Path(scratch).iterdir()):
            path.chmod(0o600)
            path.replace(folder / path.name)


def _refuse_to_overwrite(folder: Path) -> None:
    """An earlier export may be replaced; nothing else."""
    taken = [name for name in (MODEL, *AT_TIMES, *OTHERS) if (folder / name).exists()]
    with contextlib.suppress(OSError, ValueError):
        if "classes" in files.read_json(folder / "preprocessing.json"):
            return
    if taken or folder.is_file():
        raise InputError(f"{folder / taken[0] if taken else folder} exists. Choose a new folder.")


def _as_onnx(
    module: nn.Module, examples: dict[str, tuple[Any, Any]], outputs: list[str]
) -> torch.onnx.ONNXProgram:
    """``examples`` has a tensor or a dict of them for each argument, and the axes that vary."""
    inputs = {name: own for name, (own, _) in examples.items()}
    names = [n for name, own in inputs.items() for n in (own if isinstance(own, dict) else [name])]
    # These warn of every optional package that is absent, and of each constant left unfolded.
    noise, logs = io.StringIO(), map(logging.getLogger, ("torch.onnx", "onnxscript"))
    levels = {log: log.level for log in logs}
    for log in levels:
        log.setLevel(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stdout(noise),
            sdpa_kernel(SDPBackend.MATH),  # a fused kernel's strides break the views that follow it
        ):
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                module.eval(),
                kwargs=inputs,
                input_names=names,
                output_names=outputs,
                dynamic_shapes={name: axes for name, (_, axes) in examples.items()},
                dynamo=True,
            )
    except Exception as error:  # a user's module can hold anything
        raise RunError(
            f"The model cannot be written as ONNX: {error.__cause__ or error}"
        ) from error
    finally:
        for log, level in levels.items():
            log.setLevel(level)
    assert program
    for node in program.model.graph.all_nodes():  # the exporter's notes hold this machine's paths
        node.metadata_props.clear()
        node.doc_string = None
    return program


def _description(metadata: ModelMetadata, site: str) -> Values:
    spec, task = metadata.spec, TASKS[metadata.spec.options.task]
    return {
        "site": site,
        "classes": list(spec.answers),
        "shape": metadata.shape,
        "task": task.name,
        "answers": dict(task.answer_columns),
        "kind": spec.modality.name,
    } | spec.modality.exported(spec)
