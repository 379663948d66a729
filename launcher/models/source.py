"""Where a model comes from: its config, tokenizer and weights."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import AutoTokenizer, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.utils import cached_file

from launcher.data.chat_template import TEMPLATE_TOKENS, built_in_template
from launcher.data.example import ModelKind
from launcher.errors import InputError, listing
from launcher.files import file_digest, json_digest, read_json
from launcher.models.configs import names_a_type, read_config, suit_to_tokenizer
from launcher.models.families import SHAPE, Family, family_of, family_type
from launcher.models.mask_files import mask_files, read_masks
from launcher.models.model_files import check_folder, hub_commit, hub_problem, stored_tensor, weight_files
from launcher.models.positions import context_of, lengthen_positions
from launcher.models.prunable import Prunable
from launcher.models.reshaping import cut_model, restore_shape, shaped_class
from launcher.models.summaries import SUMMARY_FILE
from launcher.models.weights import ReadWhole, quantise
from launcher.spec.job import ModelSpec
from launcher.spec.settings import read_typed

DESCRIBING_FILES = ("config.json", "tokenizer*", "vocab.*", "merges.txt", "*_mask.pt", SUMMARY_FILE)
transformers.logging.disable_progress_bar()


class ModelSource:
    """Everything but `load` works without the weights."""

    def __init__(self, spec: ModelSpec, tokenizer_folder: Path | None = None, labels: list[str] | None = None) -> None:
        """`tokenizer_folder` is an export, whose tokenizer has the spec's template and tokens already.

        With `labels`, the model gets a head for those classes. They may be set later, before it is built.
        """
        self.labels = labels
        self.trained_in: torch.dtype | None = None
        """Weights are rounded to this before they are quantised, so that they come out as they did in training."""
        self.folder = Path(spec.name) if Path(spec.name).is_dir() else None
        self.seed = 0
        """Of random weights."""
        has_no_files = spec.random_weights and (names_a_type(spec) or Path(spec.name).is_file())
        if has_no_files and not (spec.tokenizer or tokenizer_folder):
            raise InputError(f"model.name: {spec.name} comes without a tokenizer. Name one in model.tokenizer.")
        # With the commit pinned, every rank gets the same files, and cached ones need no request.
        self.spec = spec if self.folder or has_no_files else spec.model_copy(update={"revision": hub_commit(spec)})
        self._options = {"revision": self.spec.revision, "trust_remote_code": spec.trust_remote_code}
        if self.folder and not spec.random_weights:
            check_folder(self.folder)
        with self._explained("its config"):
            self.config = read_config(self.spec)
        masked = self.config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
            self.config, "is_decoder", False
        )
        if masked and self.kind == "decoder":
            raise InputError(
                f"model.name: {spec.name} is an encoder of the type {self.config.model_type}, which sees later tokens. "
                "Of those, zerolora trains BERT, RoBERTa and XLM-RoBERTa."
            )
        field, name = ("model.tokenizer", spec.tokenizer) if spec.tokenizer else ("model.name", spec.name)
        with self._explained("its tokenizer", field, name):
            options = self._options | ({"revision": None} if spec.tokenizer else {})
            self.tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder or name, **options)
        if self.tokenizer.vocab_size <= len(self.tokenizer.all_special_ids) + 1:
            raise InputError(f"{field}: {name} has no tokenizer files. Save them there, or set model.tokenizer.")
        if has_no_files or (spec.random_weights and spec.tokenizer):
            suit_to_tokenizer(self.config, self.tokenizer, spec.config_overrides)
        self.added_ids: list[int] = []
        if not tokenizer_folder:
            self._adapt_tokenizer()
        if "strftime_now" in str(self.tokenizer.chat_template) and not spec.template_date:
            self.spec = self.spec.model_copy(update={"template_date": date.today()})

    @property
    def kind(self) -> ModelKind:
        return family_type(self.config).kind

    @property
    def is_built_whole(self) -> bool:
        """It cannot be loaded in shards, and is cut into those afterwards."""
        is_cut = getattr(self.config, SHAPE, None) or (self.folder and mask_files(self.folder))
        return bool(self.spec.random_weights or is_cut)

    @property
    def context(self) -> int | None:
        return self.spec.max_positions or context_of(self.config)

    @property
    def rows(self) -> int:
        """Of the embedding, as it is stored."""
        config = self.config.get_text_config()
        return int(getattr(config, "padded_vocab_size", None) or config.vocab_size)

    def rows_for(self, ids: Iterable[int]) -> int:
        """Some tokenizers have tokens past the embedding's end. It grows only if one of them is among `ids`."""
        return max(self.rows, len(self.tokenizer)) if any(id_ >= self.rows for id_ in ids) else self.rows

    @cached_property
    def digest(self) -> str:
        """Changes whenever the model's weights, config or tokenizer do."""
        if self.spec.random_weights:
            return json_digest({**self.config.to_diff_dict(), "transformers_version": None})
        if not self.folder:
            return str(self.spec.revision)
        others = sorted(path for pattern in DESCRIBING_FILES for path in self.folder.glob(pattern) if path.is_file())
        return json_digest({path.name: file_digest(path) for path in [*others, *weight_files(self.folder)]})

    def token_names(self, ids: Iterable[int]) -> dict[int, str]:
        return {id_: self.tokenizer.convert_ids_to_tokens(id_) or str(id_) for id_ in ids}

    def download(self) -> list[Path]:
        """Fetch what `load` will need into the cache, and return the files of the weights."""
        if self.spec.random_weights:
            return []
        if self.folder:
            return weight_files(self.folder)

        def fetched(name: str) -> str | None:
            return cached_file(
                self.spec.name,
                name,
                revision=self.spec.revision,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
            )

        with self._explained("its weights"):
            fetched("generation_config.json")
            for name in ("model.safetensors", "pytorch_model.bin"):
                index = None if fetched(name) else fetched(f"{name}.index.json")
                files = [*map(fetched, {*read_json(Path(index))["weight_map"].values()} if index else [name])]
                if all(files):
                    return [Path(str(file)) for file in files]
        raise InputError(f"model.name: the weights of {self.spec.name} are not cached, and cannot be downloaded here.")

    def skeleton(self) -> PreTrainedModel:
        """The model's structure, with no memory behind its weights."""
        with torch.device("meta"):
            return self._finished(self._from_config(), torch.Tensor.detach)

    def _from_config(self, **settings: Any) -> PreTrainedModel:
        with self._explained("a model for this objective from it"):
            config, auto = self._labelled_config(), self._auto_class
            remote = getattr(config, "auto_map", {}).get(auto.__name__)
            if remote and self.spec.trust_remote_code:  # from_config would take the code of the newest revision
                return get_class_from_dynamic_module(remote, self.spec.name, revision=self.spec.revision)(config)
            restore_shape(model := auto.from_config(config, trust_remote_code=False, **settings))
            return model

    def load(self, dtype: torch.dtype | None, read: ReadWhole = torch.Tensor.detach) -> PreTrainedModel:
        """`None` keeps the precision that the weights are stored in."""
        # SDPA silently leaves out the cap on attention scores.
        capped = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        if self.spec.random_weights:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(self.seed)
                drawn = self._from_config(dtype=dtype or torch.float32, attn_implementation="eager" if capped else None)
            return self._finished(drawn.eval(), read)
        if not torch.cuda.is_available():  # memory from the loader's threads could not be reused once it is freed
            os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
        loader = self._auto_class
        if getattr(self.config, SHAPE, None):
            loader = shaped_class(loader._model_mapping[type(self.config)])
        with self._explained("its weights"), _quietly(bool(self.labels) or self.kind == "encoder_decoder"):
            model, found = loader.from_pretrained(
                self.spec.name,
                dtype=dtype or "auto",
                output_loading_info=True,
                attn_implementation="eager" if capped else None,
                ignore_mismatched_sizes=bool(self.labels),
                config=self._labelled_config(),
                **self._options,
            )
        absent = sorted({*found["missing_keys"], *(entry[0] for entry in found["mismatched_keys"])})
        in_head = tuple(f"{name}." for name in family_of(model).class_head)
        if missing := [name for name in absent if not name.startswith(in_head)]:
            raise InputError(
                f"model.name: {self.spec.name} has no weights for {listing(missing)}, so they would be random. "
                "Name a whole language model."
            )
        model.new_parameters = absent
        return self._finished(model, read)

    @property
    def _auto_class(self) -> Any:
        if self.labels:
            return transformers.AutoModelForSequenceClassification
        return (
            transformers.AutoModelForSeq2SeqLM if self.kind == "encoder_decoder" else transformers.AutoModelForCausalLM
        )

    def _labelled_config(self) -> Any:
        config = deepcopy(self.config)
        if names := dict(enumerate(self.labels or ())):
            config.update({"id2label": names, "label2id": {name: index for index, name in names.items()}})
            config.problem_type = "single_label_classification"
        return config

    def _finished(self, model: PreTrainedModel, read: ReadWhole) -> PreTrainedModel:
        if self.spec.max_positions:
            lengthen_positions(family_of(model), self.spec.max_positions, read)
        self._keep_own_head(family := family_of(model))
        if self.folder and mask_files(self.folder):
            cut_model(family, read_masks(self.folder, Prunable(family)))
        if self.spec.quantize:
            quantise(family_of(model), self.spec.quantize, self.trained_in)
        return model

    def _keep_own_head(self, family: Family) -> None:
        """A config may tie a head that has weights of its own, as Flan-T5's does. transformers sees that by comparing
        the two, which it cannot do in a skeleton, or in shards."""
        head, weight = family.head, family.embedding.weight
        if self.spec.random_weights:
            return
        if head is None or head.weight is not weight or not (weight.is_meta or hasattr(weight, "ds_id")):
            return
        own: Any = weight
        if self.folder or not weight.is_meta:
            own = stored_tensor(self.download(), f"{family.name_of(head)}.weight")
            tied = None if own is None else stored_tensor(self.download(), f"{family.name_of(family.embedding)}.weight")
            if own is None or tied is None or torch.equal(own, tied):
                return
        elif getattr(family.config, "scale_decoder_outputs", True):  # a plan downloads no weights
            return
        head.weight = torch.nn.Parameter(
            torch.empty_like(weight) if weight.is_meta else own.to(weight.dtype, copy=True)
        )

    def _adapt_tokenizer(self) -> None:
        spec, tokenizer = self.spec, self.tokenizer
        needed = [
            token for token in TEMPLATE_TOKENS.get(str(spec.chat_template), ()) if token not in tokenizer.get_vocab()
        ]
        tokenizer.add_tokens(tokens := [*spec.new_tokens, *needed], special_tokens=True)
        self.added_ids = tokenizer.convert_tokens_to_ids(tokens)
        if spec.template_file:
            tokenizer.chat_template = read_typed(Path(spec.template_file))
        elif spec.chat_template:
            tokenizer.chat_template = built_in_template(spec.chat_template, tokenizer)

    @contextmanager
    def _explained(self, what: str, field: str = "model.name", name: str | None = None) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, ImportError, RuntimeError, SafetensorError, StrictDataclassError) as error:
            if isinstance(error, RuntimeError) and "mismatch" not in str(error):
                raise
            if "trust_remote_code" in str(error):
                cause = "it needs the Python code that comes with it. Read that, then set model.trust_remote_code"
            elif "mismatch" in str(error) and self.spec.config_overrides:
                cause = "model.config_overrides changes their shapes. See model.random_weights and model.max_positions"
            else:
                cause = hub_problem(error) or str(error).strip().splitlines()[0].rstrip(".")
            raise InputError(f"{field}: {name or self.spec.name}: cannot load {what}: {cause}.") from None


@contextmanager
def _quietly(quiet: bool) -> Iterator[None]:
    """transformers would warn of a new class head, or of Flan-T5's own. `load` refuses any real lack."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.ERROR if quiet else level)
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
