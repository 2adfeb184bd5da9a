"""Fuzzes one of the readers of users' files, from which only InputError may escape.

    pip install atheris
    python tests/fuzz.py labels 600

Each new kind of failure is printed, and its input is kept in the folder that the first line names.
test_fuzz.py runs the targets on their first inputs, and on what fuzzing has found.
"""

import logging
import os
import sys
import tempfile
import traceback
from contextlib import nullcontext, suppress
from pathlib import Path

from files import options_of

if IS_SCRIPT := __name__ == "__main__":
    import atheris

READERS = ["fedkin.config", "fedkin.core", "fedkin.data", "tomllib"]
with atheris.instrument_imports(include=READERS) if IS_SCRIPT else nullcontext():
    import tomli_w

    import fedkin
    from fedkin import recipes
    from fedkin.config import read_config
    from fedkin.data.readers.images.labels import read_labels

IMAGES = ["0001.png", "0002.png", "cat/3.jpg", "dog/3.jpg", "Äpfel/scan 4.dcm"]


def table(content, folder):
    """The first byte chooses the settings, and the rest is a site's file."""
    choices = [{}, {"decimal": ","}, {"group": "patient", "folds": 2}, {"task": "number"}]
    choices += [{"dates": "seen", "censored": "limit"}, {"categorical": "age", "missing": "-9"}]
    (folder / "sites").mkdir(exist_ok=True)
    (folder / "sites/a.csv").write_bytes(content[1:])
    with suppress(fedkin.InputError):
        sites = fedkin.load_sites(folder / "sites", **choices[sum(content[:1]) % len(choices)])
        assert sites.inputs.isfinite().all()


def rows(header, separator, *cells):
    lines = (separator.join(own[at % len(own)] for own in cells) for at in range(12))
    return "\n".join([header, *lines]).encode()


def labels(content, folder):
    """The first byte chooses the settings, and the rest is the file."""
    choice = sum(content[:1])
    settings = [{}, {"label": "Finding"}, {"group": "patient"}, {"missing": ["cat"]}][choice % 4]
    path = folder / "labels.csv"
    path.write_bytes(content[1:])
    try:
        read = read_labels(path, IMAGES, options_of(1 if choice & 4 else 2, **settings))
    except fedkin.InputError as error:
        assert path.name in str(error)
    else:
        assert read.annotations.keys() <= set(IMAGES)
        assert all(str(finding) for finding in read.findings)


def settings(content, folder):
    """Settings that are accepted must also be stored and read back as they were."""
    if b":" in content or b"3a" in content.lower():  # a colon would name a module to import
        return
    path = folder / "job.toml"
    path.write_bytes(content)
    try:
        config = read_config(path, {})
    except fedkin.InputError as error:
        assert path.name in str(error)
    else:
        path.write_bytes(tomli_w.dumps(config.as_table()).encode())
        assert read_config(path, {}).as_table() == config.as_table()


def without_comments(recipe):
    return "\n".join(line.partition("#")[0] for line in recipes.text(recipe).splitlines()).encode()


FIRST_INPUTS = {
    table: [
        b"\0" + rows("age,ward,label", ",", ["41", "7.5", ""], ["icu", '"a,b"'], ["y", "n"]),
        b"\1" + rows("Title\n\nage;cost;label", ";", ["1,5", "-2"], ["1.234,5 €", "7%"], "01"),
        b"\2" + rows("patient\tx\tsplit\tlabel", "\t", "abcd", "123", ["train", "test"], "ab"),
        b"\3" + rows("x,label", ",", ["1e3", "NA", "4"], ["2.5", "-1", "", "9"]),
        b"\4" + rows("seen,crp,label", ",", ["2024-03-31", "1999-01-02"], [">400", "3"], "ab"),
    ],
    labels: [
        b"\0file,label,group,split\n0001.png,cat,P1,train\n0002.png,,P1,test\ncat/3.jpg,NA,,\n",
        b"\1My study\r\n\r\nid;Image Index;Finding\r\n1;2;a|b\r\n2;1;a\r\n3;dog\\3;1,0\r\n",
        b"\2" + 'path\tclass\tPatient\n"C:\\Äpfel\\scan 4.dcm"\t"a ""b"""\t7\n'.encode("utf-16"),
        b"\4sep=|\n# note\nid|label\n1|x\nid|label\n2|y\n1|x\n",
    ],
    settings: [
        *map(without_comments, ("demo", "cgpfl-paper", "fedsc-mnist", "fedsc-cifar10-e3-d2")),
        b'[data]\nsites = "s"\nsize = 8\nbands = [4, 3, 2]\nrecode.sex = { M = 1 }\n[personalize]',
        b"extends = 'demo'\n[privacy]\nepsilon = 3\n[policy.north]\nforbid = ['features']\n",
        'data.source = "digits"\nmodel = { name = "mlp" }\n[pretrain]\nlr = 1e-3'.encode("utf-16"),
    ],
}


def main(name, seconds):
    [target] = [each for each in FIRST_INPUTS if each.__name__ == name]
    folder = Path(tempfile.mkdtemp(prefix="fedkin-fuzz-"))
    print("Inputs are kept in", folder, flush=True)
    (folder / "corpus").mkdir()
    for number, content in enumerate(FIRST_INPUTS[target]):
        (folder / f"corpus/{number}").write_bytes(content)
    os.environ["HF_HUB_OFFLINE"] = "1"
    logging.disable()
    places = set()

    def attempt(content):
        try:
            target(content, folder)
        except Exception as error:
            *_, frame = traceback.extract_tb(error.__traceback__)
            if (frame.filename, frame.lineno) not in places:
                places.add((frame.filename, frame.lineno))
                (folder / f"failure-{len(places)}").write_bytes(content)
                print(f"FAILURE {len(places)}: {content!r}\n{traceback.format_exc()}", flush=True)

    options = [f"-max_total_time={seconds}", "-timeout=30", f"-artifact_prefix={folder}/"]
    atheris.Setup([sys.argv[0], str(folder / "corpus"), *options], attempt)
    atheris.Fuzz()


if IS_SCRIPT:
    main(*sys.argv[1:])
