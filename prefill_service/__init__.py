"""The prefill service, which computes the KV blocks of prompts and sends them to decode workers."""
