"""`baton chat`: a conversation with a running server, in a terminal or through pipes."""

import contextlib
import io
import re
import sys
import time

from baton.cli.router_errors import explaining_router
from baton.cli.tool_settings import ChatSettings
from baton.client import Client, Options, RequestError, Whole
from baton.launch.connections import router_certificates
from baton.v1 import inference_pb2 as pb

_HELP = "/clear forgets the conversation, /system TEXT sets its system prompt, /quit leaves. Ctrl-C stops an answer."
# A terminal would obey these control characters, and a model can be made to write them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(settings: ChatSettings) -> int:
    connection = settings.connection
    certificates = router_certificates(connection)
    with Client(connection.router, api_key=connection.key, tls=certificates.tls if certificates else False) as client:
        with explaining_router(connection.router):
            info = client.model_info()
        if settings.model_name:
            client.tokenize("", model=settings.model_name)  # a wrong name is refused before anything is typed
        conversation = _Conversation(client, settings.system_prompt or "", _options(settings), info.max_model_len)
        if settings.quick is not None:
            conversation.say(settings.quick)
            return 0
        return _converse(conversation, settings.model_name or info.model)


def _options(settings: ChatSettings) -> Options:
    options = Options()
    if settings.model_name:
        options["model"] = settings.model_name
    if settings.temperature is not None:
        options["temperature"] = settings.temperature
    if settings.max_tokens is not None:
        options["max_tokens"] = settings.max_tokens
    if settings.seed is not None:
        options["seed"] = settings.seed
    return options


def _converse(conversation: "_Conversation", model: str) -> int:
    """The exit status is 1 if a request failed while the input came from a pipe."""
    status = 0
    interactive = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # gives input() history and editing

            readline.parse_and_bind("set enable-bracketed-paste on")  # several lines pasted are one message
        _note(f"{model}\n{_HELP}")
    while True:
        try:
            line = input("> " if interactive else "").strip()
            match line.partition(" "):
                case ("/quit" | "/exit", _, _):
                    return status
                case ("/clear", _, _):
                    conversation.turns.clear()
                case ("/system", _, text):
                    conversation.system_prompt = text
                case (word, "", _) if re.fullmatch(r"/[a-z?]+", word):  # /help, or a mistyped command
                    _note(_HELP)
                case _ if line:
                    conversation.say(line)
        except EOFError:
            return status
        except RequestError as error:
            status = 0 if interactive else 1
            _note(error.message)
        except KeyboardInterrupt:
            if not interactive:
                raise
            print()


class _Conversation:
    def __init__(self, client: Client, system_prompt: str, options: Options, max_model_len: int) -> None:
        self.system_prompt = system_prompt
        self.turns: list[pb.ChatMessage] = []  # the user's and the assistant's, in pairs
        self._client = client
        self._options = options
        answer_tokens = options.get("max_tokens") or min(1024, max_model_len // 4)
        self._longest_prompt = max_model_len - answer_tokens

    def say(self, text: str) -> None:
        """Forgets the oldest turns if they leave too little room for an answer."""
        system = (
            [pb.ChatMessage(role="system", content=_without_surrogates(self.system_prompt))]
            if self.system_prompt
            else []
        )
        turns = [*self.turns, pb.ChatMessage(role="user", content=_without_surrogates(text))]
        while len(turns) > 1 and len(self._client.tokenize(system + turns)) > self._longest_prompt:
            del turns[:2]
        answer = self._ask(system + turns)
        if forgotten := len(self.turns) + 1 - len(turns):
            _note(f"The first {forgotten} messages no longer fit the context, and are forgotten.")
        self.turns = [*turns, pb.ChatMessage(role="assistant", content=answer)]

    def _ask(self, messages: list[pb.ChatMessage]) -> str:
        whole = Whole()
        began = time.monotonic()
        reasoning = False
        with contextlib.closing(self._client.stream(messages, **self._options)) as pieces:
            for piece in pieces:
                whole.add(piece)
                for choice in piece.choices:
                    if choice.reasoning or (reasoning and choice.text):
                        _note(choice.reasoning, end="\n\n" if choice.text else "")
                        reasoning = not choice.text
                    print(_CONTROLS.sub("", choice.text) if sys.stdout.isatty() else choice.text, end="", flush=True)
        print(flush=True)
        response = whole.response()
        if sys.stdout.isatty():
            tokens = response.usage.completion_tokens
            rate = tokens / (time.monotonic() - began)
            ending = ", cut short" if response.choices[0].finish_reason == pb.FINISH_REASON_LENGTH else ""
            _note(f"{tokens} tokens, {rate:.0f}/s{ending}\n")
        return response.choices[0].text


def _without_surrogates(typed: str) -> str:
    """Bytes that are not UTF-8 reach Python as surrogates, which cannot be sent."""
    return typed.encode(errors="replace").decode()


def _note(text: str, end: str = "\n") -> None:
    text = _CONTROLS.sub("", text)
    print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, end=end, file=sys.stderr, flush=True)
