"""The reward kernels and the built-in rewards, against expected values written out here."""

import functools
import random
from fractions import Fraction

import pytest
import tiny
import torch
from tiny import DEVICE

from deepspeed_rl import rewards
from deepspeed_rl.kernels import last_number as numbers
from deepspeed_rl.kernels import text_match, token_match
from deepspeed_rl.rewards import gpu_reward_simple, last_number
from deepspeed_rl.rewards.answers import parse_answer_number, parse_kernel_answer
from deepspeed_rl.tokenization.vocabulary import Vocabulary

both_tokenizers = pytest.mark.parametrize(
    "create_tokenizer", [tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer]
)
UNKNOWN_ID = 10**6
# Each case has a response, an answer, and the reward.
NUMBER_CASES = [
    ("42", "42", 1),
    ("142", "42", 0),
    ("42", "142", 0),
    ("420", "42", 0),
    ("4.2", "42", 0),
    ("42 or 7", "42", 0),
    ("so 1,200.", "1200", 1),
    ("1200.0", "1,200", 1),
    ("1200", "1200.00", 1),
    ("1,200", "200", 0),
    ("12,345,678.50!", "12345678.5", 1),
    ("1,2,3", "3", 1),
    ("1,2000", "2000", 1),
    ("1234,567", "567", 1),
    ("a,200", "200", 1),
    ("007", "7", 1),
    (".5", "0.5", 1),
    ("end.5", "5", 1),
    ("so...5", "5", 1),
    ("x = -3", "-3", 1),
    ("-3", "3", 0),
    ("3", "-3", 0),
    ("5-3", "3", 1),
    ("(a)-3", "3", 1),
    ("-$5", "-5", 1),
    ("\u22128", "-8", 1),
    ("-0.0", "0", 1),
    ("é 42 日本", "42", 1),
    ("none", "0", 0),
    ("", "0", 0),
    ("72", "48 + 24 = 72\n#### 72", 1),
    ("1200", 1200, 1),
    ("0.00001", 1e-5, 1),
    ("3", 3.0, 1),
    ("123456789012345678901234567891", "123456789012345678901234567890", 0),
    ("1" + "0" * 200, "0", 0),
    ("-€5", "-5", 1),
    ("-£1,200.50.", "-1200.5", 1),
    ("-\\$5", "-5", 1),
    ("$-5", "-5", 1),
    ("¥5", "5", 1),
    ("7" + " and so on" * 40, "7", 1),
]


def score_tokens(match, tokenizer, rows, answers):
    # The rows are padded with a digit, which would change the result if it were read.
    nine = tokenizer.convert_tokens_to_ids("9")
    width = max(map(len, rows)) + 2
    ids = torch.tensor([row + [nine] * (width - len(row)) for row in rows], device=DEVICE)
    lengths = torch.tensor([len(row) for row in rows], device=DEVICE)
    table = numbers.ByteTable.from_pieces(Vocabulary(tokenizer).list_token_bytes(), DEVICE)
    return match(ids, lengths, table, answers).tolist()


def format_number(number):
    """Writes a number with a needless zero at each end."""
    sign = "-" if number.negative else ""
    return f"{sign}0{number.whole.decode()}.{number.fraction.decode()}0"


def test_last_number_on_text():
    texts, answers, expected = zip(*NUMBER_CASES, strict=True)
    assert last_number(completions=texts, answer=answers) == list(expected)
    chat = [{"role": "assistant", "content": "so 1,200."}]
    assert last_number([chat], ["1200"], prompts=["x"]) == [1.0]


@pytest.mark.parametrize("answer", ["", "five", None, ["1", "2"], float("nan")])
def test_an_answer_without_a_number_is_refused(answer):
    with pytest.raises(ValueError, match="holds a number"):
        last_number(["1"], [answer])


@pytest.mark.kernel
@both_tokenizers
@pytest.mark.parametrize("match", [numbers.match_triton, numbers.match_torch])
def test_last_number_on_tokens(match, create_tokenizer):
    tokenizer = create_tokenizer()
    texts, answers, expected = zip(*NUMBER_CASES, strict=True)
    rows = tokenizer(list(texts))["input_ids"]
    parsed_answers = [parse_answer_number(answer) for answer in answers]
    assert score_tokens(match, tokenizer, rows, parsed_answers) == list(expected)


def draw_answer(text, rng):
    """Returns the last number in a text, or one that differs a little from it."""
    number = numbers.read_last_number(text.encode()) or numbers.Number(False, b"", b"")
    correct = format_number(number)
    unsigned = correct.lstrip("-")
    return rng.choice([correct, correct, correct + "1", unsigned[2:] or "0", "-" + unsigned])


@pytest.mark.kernel
@pytest.mark.slow
@both_tokenizers
def test_tokens_score_as_their_text_does_however_it_is_split(create_tokenizer):
    tokenizer = create_tokenizer()
    rng = random.Random(0)
    pieces = Vocabulary(tokenizer).list_token_bytes()
    alphabet = [pieces.index(piece.encode()) for piece in [*"0012599,,..-$ a)", *tiny.PIECES]]
    alphabet += [tiny.PAD, UNKNOWN_ID]
    rows = [rng.choices(alphabet, k=rng.randint(1, 9)) for _ in range(120)]
    texts = []
    for row in rows:
        known_ids = [token for token in row if token != UNKNOWN_ID]
        texts.append(tokenizer.decode(known_ids, skip_special_tokens=True))
    answers = [draw_answer(text, rng) for text in texts]

    expected = last_number(texts, answers)

    assert 30 < sum(expected) < 100
    parsed_answers = [parse_answer_number(answer) for answer in answers]
    for match in numbers.match_triton, numbers.match_torch:
        assert score_tokens(match, tokenizer, rows, parsed_answers) == expected


def test_numbers_as_python_writes_them_are_read_exactly():
    rng = random.Random(0)
    for _ in range(300):
        lowest = -(10 ** rng.randint(1, 12))
        highest = 10 ** rng.randint(1, 12)
        value = rng.randint(lowest, highest) / 100
        number = numbers.read_last_number(f"1, 2 and {value:,.2f}.".encode())
        assert Fraction(format_number(number)) == Fraction(f"{value:.2f}")


@pytest.mark.kernel
@pytest.mark.parametrize(
    "search", [token_match.contains_pattern_triton, token_match.contains_pattern_torch]
)
def test_patterns_are_found_as_python_finds_substrings(search):
    torch.manual_seed(0)
    ids = torch.randint(3, (40, 300))
    patterns = torch.randint(3, (40, 7))
    lengths = torch.randint(301, (40,))
    pattern_lengths = torch.randint(8, (40,))
    # This match crosses from one block into the next, and ends where its row does.
    ids[0, 253:260] = patterns[0]
    lengths[0] = 260
    pattern_lengths[0] = 7

    found = search(*(tensor.to(DEVICE) for tensor in (ids, patterns, lengths, pattern_lengths)))

    expected = []
    for row in range(40):
        text = bytes(ids[row, : lengths[row]].tolist())
        pattern = bytes(patterns[row, : pattern_lengths[row]].tolist())
        expected.append(bool(pattern) and pattern in text)
    assert found.tolist() == expected


@pytest.mark.kernel
@pytest.mark.parametrize(
    "find", [text_match.find_fragments_triton, text_match.find_fragments_torch]
)
def test_fragments_are_found_across_tokens_and_not_in_padding(find):
    table = numbers.ByteTable.from_pieces([b"thi", b"nk", b">", b"1/2", b""], torch.device(DEVICE))
    ids = torch.tensor([[0, 4, 1, 2], [3, 0, 1, 2], [1, 0, UNKNOWN_ID, 3]], device=DEVICE)
    lengths = torch.tensor([4, 3, 3], device=DEVICE)
    found = find(ids, lengths, table, [b"think>", b"/", b"kt", b"think"])
    assert found.tolist() == [[1, 0, 0, 1], [0, 1, 0, 1], [0, 0, 1, 0]]


@pytest.mark.kernel
def test_gpu_reward_simple():
    ids = torch.tensor(
        [[5, 6, 7, 2, 0], [5, 2, 6, 7, 0], [6, 5, 7, 2, 0], [5, 5, 5, 6, 7], [6, 9, 6, 7, 0]],
        device=DEVICE,
    )
    assert gpu_reward_simple(ids, [6, 7], 2).tolist() == [1, 0, 0, 1, 1]
    assert gpu_reward_simple(ids, [6, 7], [2, 9]).tolist() == [1, 0, 0, 1, 0]
    assert gpu_reward_simple(ids, [6, 7], None).tolist() == [1, 1, 0, 1, 1]
    assert gpu_reward_simple(ids, [], 2).tolist() == [0] * 5
    padded = torch.tensor([[7, -1], [5, 2], [-1, -1], [6, 7], [7, 6]])
    assert gpu_reward_simple(ids, padded, 2).tolist() == [1, 1, 0, 1, 0]
    assert gpu_reward_simple(ids[0], torch.tensor([6, 7]), 2).item() == 1
    assert gpu_reward_simple(ids[:, :0], [6], 2).tolist() == [0] * 5
    with pytest.raises(ValueError, match="rows, tokens"):
        gpu_reward_simple(ids, padded[:2], 2)


TEXT_CASES = {
    "exact_match": [
        (" é b\n", "é b", 1),
        ("é  b", "é b", 0),
        ("ab", "a", 0),
        ("a", "ab", 0),
        ("", "a", 0),
        ("72", "x #### 72", 1),
    ],
    "contains": [
        ("in Köln.", "Köln", 1),
        ("köln", "Köln", 0),
        ("Köl", "Köln", 0),
        ("x" * 70 + "42", 42.0, 1),
    ],
    "boxed": [
        (r"\boxed{\frac{1}{ 2}} ok}", r"\frac{1}{ 2}", 1),
        (r"\boxed{1} \boxed{2}", "1", 0),
        (r"\boxed{1} \boxed{1", "1", 0),
        (r"\boxed{\{1}", r"\{1", 1),
        ("1}", "1", 0),
        (r"\boxed{}", "1", 0),
        (r"\boxed{3}", r"So $\boxed{3}$.", 1),
        (r"\boxed{" + "{" * 40 + "}" * 41, "{" * 40 + "}" * 40, 1),
    ],
    "gsm8k": [
        ("5 #### $1,200.\n7", "1200", 1),
        ("72", "72", 0),
        ("#### 1 ####\n -2", "-2", 1),
        ("72 ####", "72", 0),
        ("#### 172", "a\n#### 72", 0),
    ],
}


NOISE = [*"{}\\# \n\té日😀\u00a0a1,.-", "\\boxed{", "####"]
ANSWER_TEMPLATES = {"boxed": "\\boxed{%s}", "gsm8k": "#### %s\n"}


def draw_noise(rng):
    return "".join(rng.choices(NOISE, k=rng.choice([0, 0, 1, 9])))


def draw_text_case(mode, rng):
    """Returns a response and its answer. The response often has the answer, amid noise."""
    answer = rng.choice(["1", "-1,000.5"] if mode == "gsm8k" else ["a{é}", "日 1", "1"])
    before = draw_noise(rng)
    after = draw_noise(rng)
    wrong_answer = answer[:-1] + draw_noise(rng)
    written = answer if rng.random() < 0.6 else wrong_answer
    return before + ANSWER_TEMPLATES.get(mode, "%s") % written + after, answer


@pytest.mark.kernel
@both_tokenizers
@pytest.mark.parametrize("mode", TEXT_CASES)
def test_text_kernels_on_fixed_cases_and_on_random_text(mode, create_tokenizer, monkeypatch):
    # Markers and boxes then cross from one block into the next.
    monkeypatch.setattr(text_match, "BLOCK_SIZE", 16)
    tokenizer = create_tokenizer()
    reward = getattr(rewards, mode)
    texts, answers, expected = map(list, zip(*TEXT_CASES[mode], strict=True))
    assert reward(completions=texts, answer=answers) == expected

    rng = random.Random(0)
    for _ in range(40):
        text, answer = draw_text_case(mode, rng)
        texts.append(text)
        answers.append(answer)
    expected = reward(completions=texts, answer=answers)
    assert 5 < sum(expected) < len(expected) - 5

    rows = [[tiny.PAD, *row, UNKNOWN_ID] for row in tokenizer(texts)["input_ids"]]
    parsed_answers = [parse_kernel_answer(mode, answer) for answer in answers]
    for implementation in text_match.match_text_triton, text_match.match_text_torch:
        match = functools.partial(implementation, mode)
        assert score_tokens(match, tokenizer, rows, parsed_answers) == expected


@pytest.mark.parametrize(
    "answer",
    [
        "3,5",
        "1/2",
        "1e5",
        r"\frac{1}{2}",
        "1, 200",
        r"1{,}200^2",
        "12:30",
        "1.20.000",
        "(2)",
        "2-",
        "(3, 4)",
        "2^{10}",
        "2x",
        "√2",
        "1.5 million",
    ],
)
def test_an_answer_whose_last_number_is_only_a_part_is_refused(answer):
    with pytest.raises(ValueError, match="only a part"):
        last_number(["5"], [answer])


def test_the_rewards_without_a_kernel():
    good = "<think>a</think>\n<answer>b</answer>"
    assert rewards.format([good, good + "c", good * 2, "<answer>b</answer>"]) == [1, 0, 0, 0]
    assert rewards.length_penalty(["a b", "a"], [[1], [1] * 9], max_length=4) == [-0.25, -1]
    assert rewards.repetition_penalty(["a b a b a", "a"], ngram_size=2) == [-0.5, 0]
    pytest.importorskip("math_verify")
    assert rewards.math([r"$\boxed{0.5}$", "so 3"], [r"\frac{1}{2}", "x\n#### 4"]) == [1, 0]


def test_decoding_from_a_byte_table_equals_the_tokenizers():
    tokenizer = tiny.chatml_tokenizer()
    tokenizer.add_tokens(["<think>", " spaced é", "é"])
    tokenizer.add_tokens(["<mark>"], special_tokens=True)
    vocabulary = Vocabulary(tokenizer)
    assert vocabulary._is_byte_level
    assert not Vocabulary(tiny.sentencepiece_tokenizer())._is_byte_level
    rng = random.Random(0)
    # Most of these sequences are not valid UTF-8.
    for _ in range(300):
        ids = [rng.randrange(len(tokenizer) + 2) for _ in range(rng.randrange(30))]
        for keep_special in True, False:
            expected = tokenizer.decode(ids, skip_special_tokens=not keep_special)
            assert vocabulary.text(ids, keep_special) == expected
