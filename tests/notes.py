"""Made-up texts, and tiny sentence encoders with random weights, saved as published ones are."""

import csv
import json

import numpy as np
import torch

TOPICS = {
    "heart": ["chest", "pulse", "valve", "murmur", "artery"],
    "lung": ["cough", "breath", "wheeze", "sputum", "asthma"],
}
FILLERS = [
    *("the", "and", "with", "was", "patient", "today", "seen", "mild", "severe", "again"),
    *("morning", "evening", "ward", "nurse", "doctor", "reports", "since", "monday", "friday"),
]
LETTERS = "abcdefghijklmnopqrstuvwxyz"
SPECIAL = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]"]
VOCABULARY = [*SPECIAL, *FILLERS, *(w for own in TOPICS.values() for w in own), "query", ":"]
VOCABULARY += [*LETTERS, *(f"##{letter}" for letter in LETTERS)]
SITES = ("east", "north", "south")
NETWORK = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "max_position_embeddings": 40,
    "pad_token_id": 1,
}
JOB = """\
data = { sites = "sites", text = "note" }
model.weights = "encoder"
personalize.method = "auto"
report.html = false
"""


def save_sentence_encoder(
    folder, kind="bert", pooling=None, steps=("Normalize",), files=None, **settings
):
    """Returns the network and the tokenizer. Without ``pooling`` it is a plain language model."""
    import transformers

    config = transformers.AutoConfig.for_model(kind, **NETWORK | settings)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        auto = transformers.AutoModelForTextEncoding if kind == "t5" else transformers.AutoModel
        network = auto.from_config(config).eval()
        for parameter in network.parameters():  # so that no layer is near the identity
            parameter.data += 0.1 * torch.randn_like(parameter)
    network.save_pretrained(folder)
    tokenizer = transformers.BertTokenizer({word: at for at, word in enumerate(VOCABULARY)})
    tokenizer.save_pretrained(folder)
    files = dict(files or {})
    if pooling is not None:
        kinds = ["Transformer", "Pooling", *steps]
        files["1_Pooling/config.json"] = pooling
        files["modules.json"] = [
            {"path": f"{at}_{own}" if at else "", "type": f"sentence_transformers.models.{own}"}
            for at, own in enumerate(kinds)
        ]
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return network, tokenizer


def notes(seed, count=40, words=12):
    """Rows whose text has some words of its label's topic."""
    rng, rows = np.random.default_rng(seed), []
    for at in range(count):
        label = list(TOPICS)[at % 2]
        drawn = [*rng.choice(TOPICS[label], 3), *rng.choice(FILLERS, words - 3)]
        rows.append({"note": " ".join(rng.permutation(drawn)), "label": label})
    return rows


def write_rows(path, rows, **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_files(folder, rows):
    for at, row in enumerate(rows):
        path = folder / (row["label"] or "unlabeled") / f"{at}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(row["note"].encode())
    return folder


def write_job(folder, change=lambda site, rows: rows):
    save_sentence_encoder(folder / "encoder", pooling={"pooling_mode_mean_tokens": True})
    for seed, site in enumerate(SITES):
        write_rows(folder / f"sites/{site}.csv", change(site, notes(seed)))
    (folder / "job.toml").write_text(JOB)
    return folder
