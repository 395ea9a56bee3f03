"""Tells Windows code pages apart. No file says which it uses, and most bytes are valid in all."""

from __future__ import annotations

import re

import charset_normalizer

from fedexec.data.faults import Fault

_WESTERN = "cp1252"
# The East Asian pages accept nearly anything, so each is recognised by the standard it extends.
_EXTENDED = {"shift_jis": "cp932", "euc_kr": "cp949", "gb2312": "cp936", "big5": "cp950"}
_OTHER_SCRIPTS = ["cp1251", "cp1253", "cp1255", "cp1256", *_EXTENDED]
# Statistics cannot tell Latin pages apart on a list of names, so each is known by a language:
# its page, its accented letters, and some whose bytes no Western language uses together.
_LATIN = [
    ("cp1250", "áčďéěíňóřšťúůýžöü", "řě"),
    ("cp1250", "áéíóöőúüű", "őű"),
    ("cp1254", "âçğıîöşûü", "ış"),
    ("cp1257", "ąčęėįšųūž", "ėš"),
    ("cp1257", "āčēģīķļņšūž", "āš"),
]
# Polish and Slovak letters, which in the Western page would be signs such as ³ inside a word.
_SIGN_IN_A_WORD = re.compile(rb"[a-zA-Z\xf3][\xb3\xb9\xbe\xbf\x9d][a-z]")


def code_page(block: bytes) -> str:
    """Western European, unless the words show another. Raises a `Fault` if they leave it open."""
    words = dict.fromkeys(re.findall(rb"[A-Za-z\x80-\xff]{2,}", block))
    sample = b" ".join([word for word in words if not word.isascii()][:1000])
    letters = [letter for letter in sample.decode(_WESTERN, "replace") if letter.isalpha()]
    mostly_other = sum(not letter.isascii() for letter in letters) > max(2, 0.7 * len(letters))
    if mostly_other or any(len(set(run)) > 3 for run in re.findall(rb"[\x80-\xff]{4,}", sample)):
        return _other_script(block)
    for page, alphabet, telling in _LATIN:
        found = {c for c in sample.decode(page, "replace").lower() if c.isalpha() and c > "z"}
        if set(telling) <= found <= set(alphabet):
            return page
    return "cp1250" if _SIGN_IN_A_WORD.search(sample) else _WESTERN


def _other_script(block: bytes) -> str:
    # No byte of a two-byte character is one of these.
    words = dict.fromkeys(word for word in re.split(rb'[\s,;"]+', block) if not word.isascii())
    sample = b" ".join(list(words)[:1000])
    guesses = list(charset_normalizer.from_bytes(sample, cp_isolation=_OTHER_SCRIPTS))
    clean = [guess for guess in guesses if guess.chaos == guesses[0].chaos]
    if not guesses or (len(clean) > 1 and guesses[0].coherence <= guesses[1].coherence):
        raise Fault("its words do not show which code page it is in. Save it as UTF-8.")
    return _EXTENDED.get(guesses[0].encoding, guesses[0].encoding)
