"""`examples/finetune.py` on a tiny model. `tests/test_project.py` runs it on a published one."""

import json
import shutil

import pytest
import tokenizers
import torch
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from examples import finetune
from tests.cli.commands import forked, run_script

from .folders import save_tiny, stored

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{% for one in messages %}{{ one.role }} {{ one.content }} end {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
LINES = [
    json.dumps(
        {"messages": [{"role": "user", "content": ask}, {"role": "assistant", "content": reply}]},
        ensure_ascii=False,
    )
    for ask, reply in (("a", "b c é"), ("b b a", "c"), ("c\u2028a", "a a b b"))
]


def save_chat_model(folder):
    words = ["?", "user", "assistant", "end", "a", "b", "c", "é"]
    vocabulary = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "?")
    tokenizer = tokenizers.Tokenizer(vocabulary)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    save_tiny(folder, "qwen3_moe")
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE)
    wrapped.save_pretrained(folder)
    return folder


@pytest.fixture
def model(tmp_path):
    return save_chat_model(tmp_path / "model")


def test_it_resumes_on_other_layouts_along_one_processs_curve(tmp_path, model):
    (tmp_path / "chats").write_text("\n".join(LINES), "utf-8")

    def losses(output, ranks, flags):
        arguments = model, tmp_path / "chats", tmp_path / output, "--lr", 0.003, *flags.split()
        shown = run_script(finetune.__file__, *arguments, world_size=ranks)
        return [float(line.split()[-1]) for line in shown.splitlines() if line.startswith("step")]

    found = losses("split", 4, "--steps 2 --tp 2 --sp --ep 2")
    found += losses("split", 4, "--steps 4 --cp 2 --pp 2 --fsdp")
    expected = losses("alone", 1, "--steps 4")
    assert len(expected) == 4 and expected[-1] < expected[0] - 1
    assert found == pytest.approx(expected, abs=2e-4)
    exported = stored(tmp_path / "split"), stored(tmp_path / "alone")
    torch.testing.assert_close(*exported, rtol=0, atol=1e-3)

    other = shutil.copytree(model, tmp_path / "other")
    refused = forked(finetune.__file__, other, tmp_path / "chats", tmp_path / "alone")
    assert refused.returncode == 2 and "holds a run of" in refused.stderr


def test_only_the_answer_is_learnt_and_a_bad_line_is_named(tmp_path, model):
    tokenizer, path = AutoTokenizer.from_pretrained(model), tmp_path / "chats"
    path.write_text("\n\n".join(LINES) + "\n", "utf-8-sig", newline="\r\n")  # as Notepad may
    thinking = TEMPLATE.replace("assistant {% endif", "assistant ? ? {% endif")
    for tokenizer.chat_template in (TEMPLATE, thinking):
        (tokens, labels), *others = finetune.read_chats(path, tokenizer)
        assert len(others) == 2 and tokens.tolist() == [[1, 4, 3, 2, 5, 6, 7, 3]]
        assert labels.tolist() == [[-100] * 4 + [5, 6, 7, 3]]
    unanswered = LINES[1].replace("assistant", "user")
    for line in ("{", "[]", '{"text": "a"}', '{"messages": []}', unanswered):
        path.write_text(f"{LINES[1]}\n{line}")
        with pytest.raises(SystemExit, match="chats:2 is no"):
            finetune.read_chats(path, tokenizer)
