"""What a folder's sub-folders and labels files say about each image in it."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path

from fedkin.data.findings import Finding
from fedkin.data.names import PARTS, name_key, tidy
from fedkin.data.readers.decoder import LiteralLayout
from fedkin.data.readers.images.findings import about_files
from fedkin.data.readers.images.labels import Annotation, LabelsFile, read_labels
from fedkin.data.readers.options import ReadOptions

NO_CLASS = frozenset({"", "unlabeled", "unlabelled"})
PLAIN = ("images", "imgs", "img", "labeled", "labelled")
PLAIN_IF_ALONE = ("scans", "photos", "pictures", "data", "dicom")
PATIENT = re.compile(
    r"((p|pt|pat|sub|subj|id)[\W_]*|(patient|subject|person|participant|case|lesion|specimen).*)\d"
)
BATCH = re.compile(r"batch|chunk|shard|fold|set|export|upload|archive|images|day|week|^20\d\d$")
LONG_NUMBER = re.compile(r"\d{4}")
MANY_FOLDERS = 8


def annotate(
    images: Sequence[str],
    labels_files: dict[str, Path],
    settings: ReadOptions,
    masks: Collection[str] = (),
) -> tuple[dict[str, Annotation], list[Finding]]:
    """Gives each image its label, group and split. A labels file outranks the folders.

    ``labels_files`` are keyed by the folder that each stands in, outermost first. Their rows
    about ``masks`` are passed over.
    """
    by_folder = _from_folders(images, settings.decoder.layout)
    if not settings.reads_names:  # a folder's name is no target
        by_folder = {name: own._replace(label=None) for name, own in by_folder.items()}
    annotations = dict(by_folder)
    findings = []
    by_file: set[str] = set()
    for prefix, path in labels_files.items():
        below = {name[len(prefix) :]: name for name in images if name.startswith(prefix)}
        own_masks = [name[len(prefix) :] for name in masks if name.startswith(prefix)]
        has_classes = len({by_folder[whole].label for whole in below.values()} - {None}) > 1
        listed = read_labels(path, below, settings, own_masks, has_classes)
        findings += listed.findings
        for name, whole in below.items():
            before = annotations[whole]
            row = listed.annotations.get(name, Annotation())
            labeled = row if listed.has_labels else before
            group = row.group or (before.group if settings.infers_layout else None)
            details = (before.details or {}) | (row.details or {})
            part = row.part or before.part
            annotations[whole] = labeled._replace(group=group, part=part, details=details)
        by_file.update(below.values() if listed.has_labels else ())
        findings += _against_folders(listed, {name: by_folder[w] for name, w in below.items()})
    classes = {name: own.label for name, own in by_folder.items() if name not in by_file}
    return annotations, findings + _about_inner_folders(classes)


def _about_inner_folders(classes: Mapping[str, str | None]) -> list[Finding]:
    """Warns if the classes seem to lie one folder deeper, as in dataset/cat or patient-1/benign."""
    inner = {}
    for name, label in classes.items():
        steps = [tidy(step) for step in name.split("/")[:-1]]
        deeper = steps[steps.index(label) + 1 :] if label else []
        deeper = [step for step in deeper if name_key(step) not in (*PARTS, *PLAIN)]
        if deeper and not any(own.match(name_key(deeper[0])) for own in (PATIENT, BATCH)):
            inner[name] = name_key(deeper[0])
    pairs = {(classes[name], folder) for name, folder in inner.items()}
    folders = set(inner.values())
    is_alone = len(set(classes.values()) - {None}) == 1
    if len(folders) < 2 or not (is_alone or len(pairs) > len(folders)):
        return []
    reason = (
        "their class is their outer folder, but the folders inside it look like classes too. "
        "If those are the classes, move them up, or add a labels.csv"
    )
    return about_files("warning", list(inner), reason)


def _against_folders(listed: LabelsFile, by_folder: dict[str, Annotation]) -> list[Finding]:
    """Finds the images that a labels file omits, and those that it takes out of their class."""
    rows = listed.annotations
    classes = {name_key(row.label) for row in rows.values() if row.label}
    absent = []
    moved = []
    for name, annotation in by_folder.items():
        folder = name_key(annotation.label or "")
        if name not in rows:
            if NO_CLASS.isdisjoint(map(name_key, name.split("/")[:-1])):
                absent.append(name)
        elif folder in classes and name_key(rows[name].label or "") != folder:
            moved.append(name)
    lacking = "label" if listed.has_labels else "group"
    return [
        *about_files("warning", absent, f"the labels file omits them, so they have no {lacking}"),
        *about_files("warning", moved, "the labels file overrides the class of their folder"),
    ]


def _from_folders(files: Sequence[str], literal: LiteralLayout | None) -> dict[str, Annotation]:
    """The first folder is the class, after any that says train or test, or only "images".

    If those first folders are patients', the class is the one inside.
    """
    no_class = literal.no_class if literal else NO_CLASS
    with_images = {tuple(name.split("/")[:-1]) for name in files}
    below = defaultdict(set)
    for steps in with_images:
        for depth, step in enumerate(steps):
            below[steps[:depth]].add(name_key(step))
    below_each = {steps: names - no_class for steps, names in below.items()}
    parts = {
        steps: PARTS if literal else _parts_among(names) for steps, names in below_each.items()
    }

    def is_only_a_container(steps: tuple[str, ...]) -> bool:
        """Among other folders that hold images, "train", "valid" and "scans" are classes."""
        name = name_key(steps[-1])
        siblings = below_each[steps[:-1]]
        if name in parts[steps[:-1]]:
            return steps not in with_images or siblings <= parts[steps[:-1]].keys()
        if name in PLAIN_IF_ALONE:
            return steps not in with_images or len(siblings) == 1
        return name in PLAIN

    @cache
    def holds_patients(outer: tuple[str, ...]) -> bool:
        own = [steps[len(outer) :] for steps in with_images if steps[: len(outer)] == outer]
        own = [steps for steps in own if steps and name_key(steps[0]) not in no_class]
        if literal or not own or min(map(len, own)) < 2:
            return False
        patients, inner = ({name_key(steps[depth]) for steps in own} for depth in (0, 1))
        are_many = len(patients) >= MANY_FOLDERS and all(map(LONG_NUMBER.match, patients))
        are_classes = not any(name in (*PARTS, *PLAIN) or BATCH.search(name) for name in inner)
        are_few = 1 < len(inner) < len({steps[:2] for steps in own})
        return (are_many or all(map(PATIENT.match, patients))) and are_classes and are_few

    by_folder = {}
    for steps in with_images:
        depth = 0
        part = None
        while depth < len(steps) and is_only_a_container(steps[: depth + 1]):
            part = parts[steps[:depth]].get(name_key(steps[depth]), part)
            depth += 1
        if (
            steps[depth:]
            and name_key(steps[depth]) not in no_class
            and holds_patients(steps[:depth])
        ):
            depth += 1
        is_class = depth < len(steps) and name_key(steps[depth]) not in no_class
        label = tidy(steps[depth]) if is_class else None
        inner = steps[depth + 1 :]
        if not literal and inner and below[steps[: depth + 1]] <= PARTS.keys():  # as in cat/test
            part = part or PARTS[name_key(inner[0])]
        by_folder["/".join(steps)] = Annotation(label, None, part)
    return {name: by_folder[name.rpartition("/")[0]] for name in files}


def _parts_among(folders: Collection[str]) -> Mapping[str, str]:
    """Maps folders to their parts. "training_set" counts only beside "test_set" or the like."""
    found = {}
    rests = set()
    for folder in folders:
        words = re.split(r"[\W_]+", folder)
        if part := next((PARTS[word] for word in words if word in PARTS), None):
            found[folder] = part
            rests.add(tuple(word for word in words if word not in PARTS))
    are_alike = len(rests) == 1 and {"train"} < set(found.values())
    return PARTS | found if are_alike else PARTS
