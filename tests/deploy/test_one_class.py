"""Real sites whose labels are all of one class."""

import pytest

import fedkin
from pages import write_colours
from wired import Consortium


def test_an_exact_run_on_images_of_one_class_is_refused_before_round_1(tmp_path):
    sites = Consortium(write_colours(tmp_path, 4, 0, ["blue"]), policy="exact = true")
    with pytest.raises(fedkin.InputError, match="Every labeled training image is 'blue'"):
        sites.run({"privacy.exact": True})
    assert not any(entry["round"] for entry in sites.ledger("north"))


def test_a_model_of_one_class_gives_no_answer_but_helps_to_label(tmp_path):
    (sites := Consortium(write_colours(tmp_path, 4, 1, ["blue"]))).run()
    run, data = fedkin.open_run(sites.out("north")), sites.paths["north"]
    for use in (fedkin.predict, fedkin.score, lambda run, data: run.predict(data, "north")):
        with pytest.raises(fedkin.InputError, match="knows only the class 'blue'"):
            use(run, data)
    assert len(fedkin.suggest(run, data, count=1)) == 1
