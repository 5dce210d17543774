"""The usual names of a row's fields, the likeliest first."""

MESSAGES = ("messages", "conversations", "conversation", "dialog", "dialogue", "chat", "turns")
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
REQUEST = ("question", "prompt", "instruction", "query", "problem", "user", "human")
QUESTION = (*REQUEST, "input", "inputs")  # an input is the question only where there is no other
ANSWER = ("answer", "completion", "output", "response", "assistant", "gpt", "solution", "target", "targets")
