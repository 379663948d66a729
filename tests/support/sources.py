"""Reading a source as a job does, without a model."""

from functools import cache
from itertools import groupby

from launcher.data.cache import cached_source
from launcher.data.limits import Limits
from launcher.data.prompter import Prompter
from launcher.data.sets import ExampleSet
from launcher.spec.data import Source
from tests.support import tiny


@cache
def prompter_for(style="bytes", template=None, around="<s> $A"):
    return Prompter(tiny.make_tokenizer(style, around, template))


def read(path, prompter=None, max_length=None, overflow="truncate", on_invalid="error", **source):
    limits = Limits(tiny.VOCABULARY, max_length, overflow, on_invalid)
    return ExampleSet.of([cached_source(Source(path=str(path), **source), prompter or prompter_for(), limits)])


def marked(sequence, prompter=None):
    """Its text, with the supervised parts in brackets."""
    ids, text, start = sequence.ids.tolist(), "", 0
    for supervised, run in groupby(sequence.supervised):
        stop = start + len(list(run))
        part = (prompter or prompter_for()).decode(ids[start:stop], after=ids[:start])
        text, start = text + (f"[{part}]" if supervised else part), stop
    return text


def texts(path, prompter=None, **settings):
    return [marked(example.sequences[0], prompter) for example in read(path, prompter, **settings)]
