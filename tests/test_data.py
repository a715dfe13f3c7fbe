import json

import pytest
import tiny

from deepspeed_rl.data import DataSettings, load_tasks, task_order
from deepspeed_rl.errors import InputError
from deepspeed_rl.model.limits import ModelLimits

LIMITS = ModelLimits(vocab_size=400, context=40, eos_ids=(1,), pad_id=0)
ROWS = [
    {"prompt": "é\u2028 1+1=", "answer": "2", "level": 3},
    {"prompt": [{"role": "user", "content": "2+2="}], "answer": 4},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def load(data, tokenizer=None, **settings):
    return load_tasks(data, "data", DataSettings(**settings), tokenizer or tiny.byte_level_tokenizer(), LIMITS, 8)


@pytest.mark.parametrize("add_bos", [True, False])
def test_a_string_a_chat_and_a_rendered_chat_have_one_bos_each(add_bos):
    tokenizer = tiny.tokenizer(add_bos)
    rows = [{"prompt": p} for p in ("1+1=", [{"role": "user", "content": "1+1="}], "<bos>u:1+1=<eos>a:")]
    tasks = [*load(rows, tokenizer), *load(rows[:1], tokenizer, apply_chat_template=True)]
    texts = ["".join(tokenizer.convert_ids_to_tokens(task.prompt_ids)) for task in tasks]
    assert texts == ["<bos>" * add_bos + "1+1="] + ["<bos>u:1+1=<eos>a:"] * 3


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.replace("\n", "\r\n").encode(),
        LINES.replace("\n", "\n \n").rstrip().encode(),
    ],
)
def test_files_as_people_save_them(content, tmp_path):
    (path := tmp_path / "rows.jsonl").write_bytes(content)
    tasks = load(path)
    assert [(task.prompt, task.answer) for task in tasks] == [(row["prompt"], row["answer"]) for row in ROWS]
    assert tasks[0].columns == {"answer": "2", "level": 3}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a",}', "is not valid JSON"),
        (b'{"prompt": "\xe9"}', "is not UTF-8"),
        (b'{"prompt": "\\ud83d"}', "half of a surrogate pair"),
        (b'["a"]', "is a list"),
        (b'{"Prompt": "a"}', "no column 'prompt'.*Did you mean 'Prompt'"),
        (b'{"prompt": " "}', "must be text"),
        (b'{"prompt": [{"from": "human"}]}', "must be text"),
        (b'{"prompt": "%s"}' % (b"a" * 33), r"33 prompt tokens \+ 8 new ones exceed the model's context of 40"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(line, message, tmp_path):
    (path := tmp_path / "rows.jsonl").write_bytes(b'{"prompt": "%s"}\n\n' % (b"a" * 32) + line)
    with pytest.raises(InputError, match=f"rows.jsonl, line 3.*{message}"):
        load(path)


def test_a_chat_needs_a_template():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = None
    with pytest.raises(InputError, match=r"data\[1\] is a chat.*no chat template"):
        load(ROWS, tokenizer)


def test_each_epoch_holds_every_row_once():
    order = task_order(10, range(30), seed=0, shuffle=True)
    epochs = [order[i : i + 10] for i in (0, 10, 20)]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs) and epochs[0] != epochs[1]
    assert task_order(10, range(7, 13), seed=0, shuffle=True) == order[7:13]
    assert task_order(10, range(30), seed=1, shuffle=True) != order
    assert task_order(3, range(2, 6), seed=0, shuffle=False) == [2, 0, 1, 2]
