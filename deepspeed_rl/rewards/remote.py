"""Rewards behind a URL: a server with OpenRLHF's protocol, and a language model as a judge."""

import asyncio
import datetime
import email.utils
import functools
import json
import math
import ssl
import time
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx2
import tenacity

from deepspeed_rl.errors import InputError, first_line
from deepspeed_rl.plugins import read_api_key
from deepspeed_rl.rewards.judge_prompt import (
    JUDGE_PROMPT,
    compute_marker,
    fill_template,
    list_prompt_parts,
)
from deepspeed_rl.rewards.results import parse_batch_result
from deepspeed_rl.rewards.scorer import Sample, Score, Scorer, ScoringInputError
from deepspeed_rl.rewards.signatures import build_openrlhf_arguments
from deepspeed_rl.rewards.verdicts import ForgedScoreError, parse_verdict
from deepspeed_rl.tokenization.messages import ContentPart, extract_text, has_images
from deepspeed_rl.tokenization.vocabulary import Vocabulary
from deepspeed_rl.types import Task, TextOrChat

MAX_CONNECTIONS = 32
FIRST_RETRY_SECONDS = 0.5
# A server that asks for a longer wait, as when a day's quota is used up, counts as down.
MAX_RETRY_AFTER_SECONDS = 600

# No reply can cause these statuses.
_OUTAGE_STATUSES = (401, 402, 404, 405, 407, 429)
_OUTAGE_ERRORS = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError, httpx2.InvalidURL)

_Result = TypeVar("_Result")

# Creating an SSL context takes longer than a request.
_get_ssl_context = functools.cache(ssl.create_default_context)


class RequestError(Exception):
    """One request has failed.

    Attributes:
        is_temporary: True if sending it again may succeed.
        is_outage: True if the request's replies cannot be the cause.
        is_refused: True if the server has only asked for fewer requests.
    """

    def __init__(
        self,
        message: str,
        is_temporary: bool = False,
        is_outage: bool = False,
        is_refused: bool = False,
    ) -> None:
        super().__init__(message)
        self.is_temporary = is_temporary
        self.is_outage = is_outage
        self.is_refused = is_refused


def _is_temporary(error: BaseException) -> bool:
    return isinstance(error, RequestError) and error.is_temporary


def _parse_http_date(text: str) -> float | None:
    try:
        date = email.utils.parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp()


def _parse_seconds(text: str) -> float | None:
    try:
        seconds = float(text)
    except ValueError:
        return None
    return max(0, seconds) if math.isfinite(seconds) else None


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Returns how many seconds a response asks us to wait, or None if it does not say."""
    milliseconds = _parse_seconds(headers.get("retry-after-ms", ""))
    if milliseconds is not None:
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    date = _parse_http_date(value)
    if date is None:
        return _parse_seconds(value)
    # The server's clock may differ from ours.
    now = _parse_http_date(headers.get("date", "")) or time.time()
    return max(0, date - now)


def _find_proxy(url: str) -> str | None:
    """Returns the environment's proxy for `url`. httpx2's lookup fails on ALL_PROXY=socks://."""
    parts = urlsplit(url)
    if proxy_bypass(parts.netloc):
        return None
    return getproxies().get(parts.scheme)


class _RemoteScorer(Scorer):
    """A scorer that posts JSON to one URL."""

    overlaps_decoding = True

    def __init__(self, url: str, api_key_env: str | None, timeout: float, retries: int) -> None:
        if not url.startswith(("http://", "https://")):
            raise InputError(
                f"The reward {self.name} needs a URL that starts with http:// or https://; "
                f"got {url!r}."
            )
        # A missing key is reported before training.
        read_api_key(api_key_env, url)
        self._url = url
        self._api_key_env = api_key_env
        self._timeout = timeout
        self._retries = retries
        # A semaphore belongs to one event loop, and a scorer may be used from several.
        self._semaphores: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}
        # A Retry-After holds back all requests until this `time.monotonic()`.
        self._paused_until = -math.inf
        self._num_answers = 0

    def _build_retrying(self) -> tenacity.AsyncRetrying:
        """Returns the retries of one request, which wait 1, 3, 7, ... times the first wait."""
        failures = 0
        answers_seen = self._num_answers

        def count_failure(state: tenacity.RetryCallState) -> None:
            nonlocal failures, answers_seen
            error = state.outcome.exception() if state.outcome else None
            is_refused = isinstance(error, RequestError) and error.is_refused
            is_early = (state.seconds_since_start or 0) < MAX_RETRY_AFTER_SECONDS
            # Under a rate limit, a request only waits for its turn while others get through.
            if is_refused and is_early and self._num_answers > answers_seen:
                failures = 0
            failures += 1
            answers_seen = self._num_answers

        # httpx2's own `retries` covers only failures to connect, not read timeouts or statuses.
        return tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_is_temporary),
            after=count_failure,
            stop=lambda _: failures > self._retries,
            wait=lambda _: FIRST_RETRY_SECONDS * (2**failures - 1),
            reraise=True,
        )

    def _describe_failure(self, reason: object) -> str:
        return f"The reward {self.name} got no answer from {self._url}: {reason}"

    async def _post_json(self, body: dict[str, Any]) -> Any:
        """Posts `body` with retries, and returns the JSON of the response.

        Raises:
            RequestError: No attempt succeeded, and a reply may be the cause.
            ConnectionError: There is an outage. This fails only the task, so a run survives a
                short outage and stops during a long one.
        """
        content = json.dumps(body, default=str)
        loop = asyncio.get_running_loop()
        semaphore = self._semaphores.setdefault(loop, asyncio.Semaphore(MAX_CONNECTIONS))
        async with semaphore, self._create_client() as client:
            try:
                return await self._build_retrying()(self._post_once, client, content)
            except RequestError as error:
                if error.is_outage:
                    raise ConnectionError(self._describe_failure(error)) from None
                raise

    def _create_client(self) -> httpx2.AsyncClient:
        headers = {"Content-Type": "application/json"}
        key = read_api_key(self._api_key_env, self._url)
        if key:
            headers["Authorization"] = f"Bearer {key}"
        return httpx2.AsyncClient(
            verify=_get_ssl_context(),
            timeout=self._timeout,
            headers=headers,
            proxy=_find_proxy(self._url),
            trust_env=False,
        )

    async def _post_once(self, client: httpx2.AsyncClient, content: str) -> Any:
        # Another request may extend the pause meanwhile.
        while (pause := self._paused_until - time.monotonic()) > 0:
            await asyncio.sleep(pause)
        try:
            response = await client.post(self._url, content=content, follow_redirects=True)
            if response.is_success:
                self._num_answers += 1
                return response.json()
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            is_outage = isinstance(error, _OUTAGE_ERRORS)
            raise RequestError(first_line(error), True, is_outage) from error

        status = response.status_code
        message = f"status {status}, {response.content[:200]!r}"
        is_temporary = status >= 500 or status in (408, 429)
        wait = parse_retry_after(response.headers) if is_temporary else None
        if wait is None:
            raise RequestError(message, is_temporary, status in _OUTAGE_STATUSES, status == 429)
        if wait > MAX_RETRY_AFTER_SECONDS:
            message += f". Its Retry-After of {wait:.0f} s is over {MAX_RETRY_AFTER_SECONDS} s"
            raise RequestError(message, is_outage=True)
        self._paused_until = max(self._paused_until, time.monotonic() + wait)
        raise RequestError(message, is_temporary=True, is_outage=True, is_refused=True)


async def gather_or_cancel(calls: Iterable[Awaitable[_Result]]) -> list[_Result]:
    """Runs the calls at once. If one raises, the others are cancelled and send nothing more."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class HttpScorer(_RemoteScorer):
    """Posts each group to a reward server, in OpenRLHF's format.

    Args:
        vocabulary: Decodes the prompts and the replies.
        url: The server's endpoint.
        api_key_env: The environment variable that holds a bearer token, if one is needed.
        timeout: The timeout of one attempt, in seconds.
        retries: The number of further attempts after a failure that may be temporary.
    """

    name = "http"

    def __init__(
        self,
        vocabulary: Vocabulary,
        url: str,
        api_key_env: str | None = None,
        timeout: float = 60,
        retries: int = 3,
    ) -> None:
        super().__init__(url, api_key_env, timeout, retries)
        self._vocabulary = vocabulary

    async def score_async(self, samples: Sequence[Sample]) -> list[Score]:
        try:
            return await self._request_scores(samples)
        except RequestError as error:
            group_error = error
        # One reply may have caused that, and must not escape by taking its group with it.
        errors = []
        if len(samples) > 1:
            errors = await gather_or_cancel(map(self._try_alone, samples))
        if all(errors):
            raise ConnectionError(self._describe_failure(group_error))

        # The server may compare samples, so it gets all the others at once, and no stand-ins.
        graded = [sample for sample, error in zip(samples, errors, strict=True) if not error]
        try:
            scores = iter(await self._request_scores(graded))
        except RequestError as error:
            raise ConnectionError(self._describe_failure(error)) from None
        return [Score.failed(error) if error else next(scores) for error in errors]

    async def _request_scores(self, samples: Sequence[Sample]) -> list[Score]:
        scores = parse_batch_result(await self._post_samples(samples), samples, self.name)
        if all(score.value is None for score in scores):
            return scores
        # The reward applies to this row. JSON has no NaN, so many servers write it as null.
        failed = Score.failed("the server gave null for it, and numbers for others of its group")
        return [failed if score.value is None else score for score in scores]

    async def _post_samples(self, samples: Sequence[Sample]) -> Any:
        queries, prompts, labels = build_openrlhf_arguments(samples, self._vocabulary)
        return await self._post_json({"query": queries, "prompts": prompts, "labels": labels})

    async def _try_alone(self, sample: Sample) -> str | None:
        """Returns why the server fails on this sample, or None if it does not."""
        try:
            await self._post_samples([sample])
        except RequestError as error:
            return str(error)
        return None


class JudgeScorer(_RemoteScorer):
    """Asks a model behind an OpenAI-compatible API to grade each reply.

    Args:
        vocabulary: Decodes the replies.
        base_url: The API's base URL, which usually ends in /v1.
        model: The judge's name on that server.
        api_key_env: The environment variable that holds a bearer token, if one is needed.
        prompt: The judge's prompt. It may use {prompt}, {completion}, {answer}, {scale}, and
            {marker}, a code that the reply cannot contain.
        scale: The best score. The reward is the judge's score divided by this.
        request: Further fields of the request body.
        timeout: The timeout of one attempt, in seconds.
        retries: The number of further attempts after a failure that may be temporary.
        ignore_images: If True, the prompt's images are not sent, for a judge that takes only text.
    """

    name = "judge"

    def __init__(
        self,
        vocabulary: Vocabulary,
        base_url: str,
        model: str,
        api_key_env: str | None = None,
        prompt: str = JUDGE_PROMPT,
        scale: float = 10,
        request: dict[str, Any] | None = None,
        timeout: float = 120,
        retries: int = 3,
        ignore_images: bool = False,
    ) -> None:
        super().__init__(f"{base_url.rstrip('/')}/chat/completions", api_key_env, timeout, retries)
        if "{completion}" not in prompt or not scale > 0:
            raise InputError(
                "The judge needs a prompt that contains {completion}, and a scale above 0."
            )
        self._vocabulary = vocabulary
        self._prompt_template = prompt
        self._scale = scale
        self._ignore_images = ignore_images or "{prompt}" not in prompt
        self._request = {"model": model, "temperature": 0} | (request or {})

    async def score_async(self, samples: Sequence[Sample]) -> list[Score]:
        # A group's samples share their prompt, whose images take a while to encode.
        prompts = {id(sample.task.prompt): sample.task.prompt for sample in samples}
        parts = {key: await self._list_prompt_parts(prompt) for key, prompt in prompts.items()}
        scores = await gather_or_cancel(
            self._grade(
                self._vocabulary.text(each.token_ids), each.task, parts[id(each.task.prompt)]
            )
            for each in samples
        )
        self._check_for_outage(scores)
        return scores

    async def _list_prompt_parts(self, prompt: TextOrChat) -> list[ContentPart]:
        if has_images(prompt) and not self._ignore_images:
            return await asyncio.to_thread(list_prompt_parts, prompt, False)
        return list_prompt_parts(prompt, ignore_images=True)

    def _check_for_outage(self, scores: Sequence[Score]) -> None:
        if scores and all(score.error for score in scores):
            raise ConnectionError(self._describe_failure(scores[0].error))

    async def _grade(
        self, reply: str, task: Task, prompt_parts: list[ContentPart], **more_values: str
    ) -> Score:
        """Grades one reply. `more_values` fill further fields of the template."""
        values = more_values | {
            "completion": reply,
            "answer": "(none)" if task.answer is None else str(task.answer),
            "scale": f"{self._scale:g}",
            "marker": compute_marker(reply),
        }
        try:
            content = fill_template(self._prompt_template, prompt_parts, values)
            try:
                return await self._request_score(content, reply, "Score")
            except ForgedScoreError:
                # The judge is asked again, for a label that the reply cannot have written.
                label = f"Score-{values['marker']}"
                template = f'{self._prompt_template}\n\nWrite your own score as "{label}: N".'
                content = fill_template(template, prompt_parts, values)
                return await self._request_score(content, reply, label)
        except RequestError as error:
            return Score.failed(str(error))
        except ForgedScoreError:
            return Score.failed("the verdict's only score may be a quotation from the reply")

    async def _request_verdict(
        self, content: str | list[ContentPart], **more_fields: object
    ) -> tuple[str, bool]:
        """Returns what the judge writes, and whether it has run out of tokens."""
        messages = [{"role": "user", "content": content}]
        response = await self._post_json(self._request | more_fields | {"messages": messages})
        if not isinstance(response, dict) or not {"choices", "error"} & response.keys():
            raise ScoringInputError(
                f"{self._url} does not answer as OpenAI's API does: {response!r:.200}"
            )
        try:
            choice = response["choices"][0]
            verdict = extract_text(choice["message"]["content"])
        except (LookupError, TypeError, AttributeError):
            # Gateways and content filters report some failures with the status 200.
            raise RequestError(f"the response has no verdict: {response!r:.200}") from None
        return verdict, choice.get("finish_reason") == "length"

    async def _request_score(
        self, content: str | list[ContentPart], reply: str, label: str
    ) -> Score:
        verdict, is_cut_off = await self._request_verdict(content)
        value = parse_verdict(verdict, reply, self._scale, is_cut_off, label)
        if value is not None:
            return Score(value, {}, feedback=verdict)
        if is_cut_off:
            return Score.failed("the verdict was cut off. Raise max_tokens in args.request")
        return Score.failed(
            f'the verdict has no "Score: N" within the scale. It ends with {verdict[-80:]!r}'
        )
