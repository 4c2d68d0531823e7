"""Gets the token ids of each request, from the best source that works at the moment.

`extproc.prompts` computes token ids and does no I/O. This package adds everything that does: files, threads, deadlines
and calls to the engines.

    service   `TokenizerService`, the entry point, which tries each source of ids in turn.
    models    The pool's base models, and which of them serves a name. All below is kept for each model.
    builder   Builds a model's parts, and runs its loader and its verifier.
    sources   `TokenizerState`, and the record of which source each API is using and why.
    flags     The tokenizers and templates that flags name.
    loader    Finds and loads a model's tokenizer in the background.
    store     The tokenizers of one process, shared by the models and pools that have equal ones.
    files     Reads a model's tokenizer files from a folder or the Hugging Face hub.
    remote    Asks an engine to tokenize a request.
    media     Gets the ids of a chat with images or audio, from memory or from an engine's render route.
    verifier  Compares our ids with an engine's, and switches an API to remote tokenizing if they differ.

A new source of ids goes in `TokenizerService._tokenize`. A new API goes in `extproc.prompts.apis`.
"""
