"""Which changes to a Hugging Face folder make it a new version."""

from gptserve.hosting.model_files import model_at


def test_a_named_template_is_part_of_a_model_and_a_log_is_not(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    before = model_at(tmp_path)
    (tmp_path / "train.log").write_text("step 1")
    assert model_at(tmp_path) == before
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("{{ messages }}")
    assert model_at(tmp_path) != before
