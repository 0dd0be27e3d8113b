"""Keeps its words in a variable of an ipykernel, over ZeroMQ connections that stay open."""

import ast

from dialogue import answer
from jupyter_client.manager import start_new_kernel

manager, client = start_new_kernel(startup_timeout=120)
client.execute("words = []", reply=True)


def add(word):
    cell = f"words.append({word!r})"
    reply = client.execute(cell, user_expressions={"all": "words"}, reply=True)["content"]
    return ast.literal_eval(reply["user_expressions"]["all"]["data"]["text/plain"])


answer(add)
