"""Turns a request body into the token ids that the engine will compute.

This package does no I/O. `extproc.tokenization` reads a model's files, runs this code on threads, and asks an engine
when local ids are not available. The odd rules here are copied from vLLM and transformers on purpose, because a prompt
that differs by one token misses the prefix cache from there on.

A request passes through these modules, in this order:

    apis            Finds the API by its path, parses the body, and converts it to a `Query`.
    responses       Converts OpenAI's Responses API to a chat request.
    anthropic       Converts Anthropic's Messages API to a chat request.
    query           `Query`, a completion or a chat, and the ways to get its token ids.
    tokenizer       `ChatTokenizer`, which holds one model's encoder and chat templates.
    chat            Reshapes messages and tools into a chat template's variables.
    template        Renders a chat template in a sandbox, within limits on time and size.
    encoder         Encodes text, and caches the ids of the pieces of long texts.

These modules support them:

    effective       `ModelFiles`, and the tokenizer that transformers builds from those files.
    content_format  Decides whether a template takes message content as a string or as a list.
    chunks          Decides where a text can be cut without changing its ids.
    media           Makes placeholder ids for images and audio.
    expansions      Remembers the tokens and the hash that an engine gave each such item.
    rename          Finds and replaces a body's `model` without parsing the rest.
    stored          Reads which stored response a request needs, and sets the id of the one that it creates.
    errors          The errors of this package, and the limits on one request.

To support another API, write a function that converts its body to a `Query`, and add a row to `_APIS` in `apis`.
"""
