"""Using a finished run: predictions, features, exports, and sites that come late."""

from fedkin.serving.exporting import export
from fedkin.serving.joining import join
from fedkin.serving.predicting import embed, predict

__all__ = ["embed", "export", "join", "predict"]
