"""Moves every module of a model or a pipeline, however the program then calls it.

Each module compiles when it is called from outside a trace. So `generate` moves an encoder and a
decoder, a VAE's `decode` its decoder, and nothing needs to know those libraries' methods.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.external_utils import wrap_inline
from torch.utils.weak import WeakIdKeyDictionary

from texelrt.errors import InputError
from texelrt.pytorch.compiled import backend_of
from texelrt.pytorch.owner import Owner

# Their modules pass on dicts that hold text, which Dynamo would compile again for.
_CONTAINERS = ("sentence_transformers.",)
_LARGE = 2**12  # weights of a module, from which it is worth a warning
# transformers wraps the `forward` of all its models in the same code, which Dynamo counts by.
_SETTINGS = {"recompile_limit": 64, "specialize_float": True}

owners = WeakIdKeyDictionary()


def move(model: Any, options: Mapping[str, Any]) -> None:
    owner, roots = Owner(True, **options), dict(_roots(model))
    if not roots:
        raise InputError(
            f"accelerate takes a torch.nn.Module or a pipeline that holds some, "
            f"not {type(model).__name__}"
        )
    backend = backend_of(owner)
    for name, root in roots.items():
        for path, module in root.named_modules(prefix=name):
            owners[module] = owner
            if isinstance(module.__dict__.get("forward"), _Forward):
                module.forward = module.forward.__wrapped__
            if next(module.parameters(), None) is not None:
                module._compiled_call_impl = _Call(module, module._call_impl, path, owner, backend)
        if root is not model and isinstance(model, torch.nn.Module):  # it calls `forward` itself
            root.forward = _Forward(root, root.forward, name, owner, backend)
    owners[model] = owner


def _roots(model: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(model, torch.nn.Module):
        for key, value in getattr(model, "__dict__", {}).items():
            if isinstance(value, torch.nn.Module):
                yield from _roots(value, key)
    elif any(kind.__module__.startswith(_CONTAINERS) for kind in type(model).__mro__):
        for key, child in model.named_children():
            yield from _roots(child, f"{name or type(model).__name__}.{key}")
    else:
        yield name or type(model).__name__, model


class _Call:
    """Stands where `Module.compile` puts its own, which a copy or a pickle leaves out."""

    def __init__(
        self, module: Any, plain: Callable[..., Any], name: str, owner: Owner, backend: Any
    ) -> None:
        self._module, self._plain, self._name = module, plain, name
        self._owner, self._backend = owner, backend
        self._compiled: dict[bool, Callable[..., Any]] = {}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._plain(*arguments, **keywords)
        return self._run(arguments, keywords)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run(self, arguments: Any, keywords: Any) -> Any:
        running = self._owner.running
        if running.learns:
            return self._plain(*arguments, **keywords)
        given = [x for x in (*arguments, *keywords.values()) if isinstance(x, torch.Tensor)]
        outer, before = running.part, running.runs
        running.part = outer or self._name
        try:
            if not outer and torch.is_grad_enabled() and self._wants_gradients(given):
                self._leave("it needs gradients; for inference call eval(), or use no_grad()")
                running.learns = True
                return self._plain(*arguments, **keywords)
            with torch._dynamo.config.patch(_SETTINGS):
                result = self._compile(any(map(_is_tokens, given)))(*arguments, **keywords)
            if running.runs == before and self._is_large:
                self._leave(f"Dynamo captured no graph of {type(self._module).__name__}")
            return result
        finally:
            running.part, running.learns = outer, False

    def _wants_gradients(self, given: list[Any]) -> bool:
        module = self._module
        learns = module.training and any(weight.requires_grad for weight in module.parameters())
        return learns or any(x.requires_grad for x in given)

    def _leave(self, reason: str) -> None:
        self._owner.allow(self._name, reason)
        self._owner.count(self._name, reason)

    @functools.cached_property
    def _is_large(self) -> bool:
        return bool(sum(weight.numel() for weight in self._module.parameters()) >= _LARGE)

    def _compile(self, dynamic: bool) -> Callable[..., Any]:
        """Texts change their length at every call. Pictures and sounds seldom do."""
        if dynamic not in self._compiled:
            # Dynamo starts no trace in PyTorch's own code.
            is_torchs = type(self._module).forward.__module__.startswith("torch.")
            self._compiled[dynamic] = torch.compile(
                wrap_inline(self._plain) if is_torchs else self._plain,
                backend=self._backend,
                dynamic=dynamic or None,
            )
        return self._compiled[dynamic]


class _Forward(_Call):
    def __init__(self, module: Any, plain: Callable[..., Any], *rest: Any) -> None:
        functools.update_wrapper(self, plain, updated=())
        super().__init__(module, plain, *rest)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (type(self._module).forward, self._module)


def _is_tokens(x: Any) -> bool:
    return bool(x.ndim == 2 and x.dtype in (torch.int32, torch.int64))


skip_code(_Call.__call__.__code__)
