"""Read options remember the decoder that a run's weights were fitted with."""

from fedkin.store.reading import options_from
from files import options_of


def test_options_keep_their_decoder_when_copied_and_stored():
    old, new = options_of(1, size=8), options_of(3, size=8)
    assert old != new
    assert old.model_copy(update={"size": 4}).decoder is old.decoder
    for options in (old, new):
        assert options_from(options.stored()).decoder.name == options.decoder.name
