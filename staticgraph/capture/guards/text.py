"""Guards on the settings of the process that decide how text is made and read."""

from __future__ import annotations

import codecs
import contextlib
import locale
import sys

from staticgraph.capture import cpython
from staticgraph.capture.guards.bytecode import Mentions
from staticgraph.capture.guards.codegen import Code


def guard_text_settings(code: Code, mentions: Mentions) -> None:
    strings, keeps_text = mentions.strings, mentions.keeps_text
    digits = sys.int_info.str_digits_check_threshold
    if keeps_text or any(len(text) > digits for text in strings):
        limit = sys.get_int_max_str_digits
        code.miss_if(f"{code.constant(limit)}() != {limit()}")
    if keeps_text:
        legacy = f"{code.constant(cpython.print_options)}()['legacy']"
        code.require_value(legacy, cpython.print_options()["legacy"])
    if mentions.formats and any(text.endswith("n") or "n}" in text for text in strings):
        current = f"{code.constant(locale.setlocale)}({locale.LC_NUMERIC})"
        code.require_value(current, locale.setlocale(locale.LC_NUMERIC))
    if keeps_text or not mentions.users_attributes.isdisjoint(("decode", "encode")):
        for text in sorted(strings):
            with contextlib.suppress(LookupError, ValueError):
                found = f"{code.constant(codecs.lookup_error)}({code.constant(text)})"
                code.require_identity(found, codecs.lookup_error(text))
