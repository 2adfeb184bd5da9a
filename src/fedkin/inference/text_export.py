"""What an export of a model of texts has beside any other's. ONNX holds no tokenizer."""

from importlib.resources import files as package_files

import torch
from torch import Tensor, nn

from fedkin.core.state import Values
from fedkin.models import words
from fedkin.models.sentences import SentenceEncoder

SCRIPTS = {
    "texts.py": ("fedkin.inference", "standalone_texts.py"),
    "windows.py": ("fedkin.models", "windows.py"),
    "words.py": ("fedkin.models", "words.py"),
}
TOKENIZER = "tokenizer.json"
FILES = (*SCRIPTS, TOKENIZER)


class OnTokens(nn.Module):
    """A sentence encoder from its tokenizer on, for one text."""

    def __init__(self, encoder: SentenceEncoder) -> None:
        super().__init__()
        self.encoder = encoder

    @classmethod
    def put_into(cls, model: nn.Module) -> "OnTokens | None":
        """Takes the place of a model's sentence encoder, and of the scaling in front of that."""
        for name, layer in model.named_modules():
            if isinstance(layer, SentenceEncoder):
                model.set_submodule(name, found := cls(layer))
                model.set_submodule("encoder.standardize", nn.Identity())
                return found
        return None

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        windows = self.encoder.of_windows(inputs["tokens"], inputs["mask"])
        vector = self.encoder.of_text(windows, inputs["lengths"])
        return torch.cat([vector, inputs["words"]], 1) if self.encoder.has_words else vector

    def example(self) -> tuple[dict[str, Tensor], Values]:
        """Returns inputs to trace it with, and which of their axes vary."""
        mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
        inputs = {"tokens": torch.zeros_like(mask), "mask": mask, "lengths": torch.ones(2)}
        free = torch.export.Dim.DYNAMIC
        axes: Values = {name: dict.fromkeys(range(own.ndim), free) for name, own in inputs.items()}
        if self.encoder.has_words:
            inputs["words"], axes["words"] = torch.zeros(1, words.WIDTH), None
        return inputs, axes

    def described(self) -> Values:
        own = {"window": self.encoder.window, "words": self.encoder.has_words}
        return own | self.encoder.recipe.model_dump(include={"prompt", "padding"})

    def files(self) -> dict[str, bytes]:
        scripts = {
            name: (package_files(package) / file).read_bytes()
            for name, (package, file) in SCRIPTS.items()
        }
        return scripts | {TOKENIZER: self.encoder.saved_tokenizer()}
