"""Turns text and records into megatrain's token file, with a model's own tokenizer and chat template.

Data passes through the modules in this order. `cli` reads the command line, and `jobs` and `pipeline` drive the rest.

1. `inputs` finds the files behind a name, with `splits` and `hub_datasets`.
2. `source` opens a file as text, and `formats` picks the reader that yields its records.
3. `schema` recognises each record's kind by its fields, and `unused` accounts for the fields that are left.
4. `records`, `messages` and `pairs` make a document, a prompt with its completion, or a chat of a record.
5. `rendering` gives each its text, with the spans of characters to train on. A chat goes through `chat`.
6. `tokenizer` turns the text into tokens and the spans into a mask, and `writer` writes the file.

The package `images` adds the pictures of a record to these steps.

A stored run depends on its tokens. So any change that gives other tokens or masks for the same input must raise
`preparation_revision` in the command's token_keys.hpp.
"""
