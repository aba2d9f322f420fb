"""Streams a chat with OpenAI's SDK.

pip install openai
python examples/openai_client.py "Why is the sky blue?"
"""

import argparse

from openai import OpenAI

parser = argparse.ArgumentParser()
parser.add_argument("question")
parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
args = parser.parse_args()

client = OpenAI(base_url=args.url, api_key="unused")
model = client.models.list().data[0].id
messages = [{"role": "user", "content": args.question}]
for chunk in client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=100, stream=True):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
