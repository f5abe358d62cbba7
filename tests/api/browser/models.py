"""The models that these tests serve. After a prompt of one token, each recites its script."""

from dataclasses import replace

from gptserve_model.config import GenerationDefaults
from tests.support.models import reciting_model

SCRIPT = "<script>window.ran=1</script><img src=x onerror='window.ran=1'> 雪"
SCRIPT_TOKENS = len(SCRIPT.encode())
CONTEXT = 128
TEMPLATE = "{{ messages[-1].content }}"


def reciter(name, script=SCRIPT, context=CONTEXT, **defaults):
    model = reciting_model(script + "." * (context - len(script.encode())), context=context)
    return replace(model, name=name, defaults=GenerationDefaults(**defaults))


WRITER = reciter("<b>writer</b>")
TALKER = reciter("talker", chat_template=TEMPLATE, on_context_full="stop")
