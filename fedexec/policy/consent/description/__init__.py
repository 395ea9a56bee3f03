"""What a program does, as a site works it out: `derive` finds it, and `text` words it.

A description may claim more than a program does, and never less. It rests only on what the
program's fingerprint covers, so that it stays true of every call that an approval lets in.
"""

VERSION = 1
