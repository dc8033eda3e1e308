"""Records with a label, as KTO takes them."""

import pytest

from helpers import FIXTURES, TokenFile, chat, jsonl, said

ASKED, YES = [said("user", "Is it nine?")], [said("assistant", "yes")]
RECORDS = [
    {"prompt": ASKED, "completion": YES, "label": True},
    {"prompt": ASKED, "completion": [said("assistant", "no")], "label": False},
    chat("Hello", "hello", "Is it ten?", "no, nine") | {"kto_tag": 1},
    {"prompt": "The ferry leaves", "completion": " at ten.", "label": "False"},
]


def take_labels(result):
    """Returns the bit of each sample's first token, and clears it."""
    labels = [result.mask[start] for start in result.bounds[:-1]]
    for start in result.bounds[:-1]:
        result.mask[start] = False
    return labels


def test_each_record_is_one_sample_with_its_label_and_only_the_last_answer_is_judged(prepare):
    result = prepare(jsonl(*RECORDS), "--labels")
    assert result == TokenFile.read(FIXTURES / "labels-2.tokens")  # The fixture never changes.
    assert result.notes["labels"] is True
    assert take_labels(result) == [True, False, True, False]
    assert result.trained(prepare.tokenizer) == [f"{text}<|im_end|>" for text in ("yes", "no", "no, nine", " at ten.")]


def test_a_table_may_have_its_labels_under_another_name(prepare):
    table = "prompt,completion,liked\nIs it,nine,TRUE\nIs it,ten,0\n"
    assert take_labels(prepare(table, "--labels", "--field", "label=liked", name="data.csv")) == [True, False]


def test_pairs_need_no_label(prepare):
    assert prepare(jsonl({"prompt": "Is it", "chosen": " nine", "rejected": " ten"}), "--labels").notes["pairs"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": ASKED, "completion": YES}, "no `label`"),
        ({"prompt": ASKED, "completion": YES, "label": None}, "no `label`"),
        *(({"prompt": ASKED, "completion": YES, "label": odd}, "must be true") for odd in (-1, 2, 0.5, "good", [1])),
        ({"text": "Hello", "label": True}, "plain text"),
        ({"prompt": "Is it", "chosen": " nine", "rejected": " ten", "label": True}, "both a label and two answers"),
    ],
)
def test_a_record_without_a_clear_label_is_refused_by_its_line(prepare, record, message):
    error = prepare.error(jsonl(RECORDS[0], record), "--labels")
    assert "line 2" in error
    assert message in error
