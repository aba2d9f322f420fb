"""OpenAI's REST API, with the fields and routes that vLLM adds to it."""
