"""Ctrl-C while a chat template is being rendered."""

import signal

import pytest

from gptserve_model.chat.template import ChatTemplate


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer that raises a signal")
def test_an_interrupted_rendering_is_not_given_to_the_next_conversation():
    template = ChatTemplate(
        "{% for _ in range(n) %}{% for _ in range(n) %}{% endfor %}{% endfor %}{{ text }}"
    )
    template.render({"n": 0})
    usual = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            template.render({"n": 100_000, "text": "first"})
    finally:
        signal.signal(signal.SIGALRM, usual)
    assert template.render({"n": 0, "text": "second"}) == "second"
