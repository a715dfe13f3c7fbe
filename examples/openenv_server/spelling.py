"""An OpenEnv server, as it is. Needs: pip install '.[openenv]'

python examples/openenv_server/spelling.py &
deepspeed train.py --config examples/openenv_server/ds.json
"""

import random
from typing import Any

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

WORDS = ["apple", "river", "stone", "cloud", "tiger", "lemon", "piano", "grass"]


class Reply(Action):
    message: str


class Question(Observation):
    question: str = ""


class Spelling(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, **_: Any) -> Question:
        self.word = random.Random(seed).choice(WORDS)
        return Question(question=f"Write the word {self.word} in capital letters.")

    def step(self, action: Reply, **_: Any) -> Question:
        shared = set(self.word.upper()) & set(action.message)
        return Question(done=True, reward=len(shared) / len(set(self.word)))

    @property
    def state(self) -> State:
        return State()


app = create_fastapi_app(Spelling, Reply, Question, max_concurrent_envs=128)

if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=8000, log_level="warning")
