import pytest

from baton.client import build_request


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"length_penalty": 1.0}, "length_penalty needs beam_width"),
        ({"regex": "a", "json_object": True}, "only one of json_object and regex"),
        ({"temprature": 1}, "no option 'temprature'"),
        ({"tools": []}, "tools needs a prompt that is a list of messages"),
    ],
)
def test_options_that_would_be_lost_or_misread_are_refused(options, cause):
    with pytest.raises(TypeError, match=cause):
        build_request("a", **options)


def test_options_may_complete_a_request():
    beams = build_request(build_request("a", beam_width=2), length_penalty=0.5).beam_search
    assert (beams.width, beams.length_penalty) == (2, 0.5)
