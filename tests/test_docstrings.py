"""Everything public has a complete docstring, and the examples give the output that they show."""

import doctest
import inspect
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from numpydoc.docscrape import NumpyDocString
from sklearn import ensemble

import dstack
from dstack import functional, plot
from dstack.stacking.docstrings import with_shared_text

TOP = {
    f"{module.__name__}.{name}".removeprefix("dstack."): getattr(module, name)
    for module in (dstack, functional, plot)
    for name in module.__all__
}
CLASSES = {name: thing for name, thing in TOP.items() if inspect.isclass(thing)}
SCIKIT_LEARNS = {
    *dir(ensemble.StackingClassifier),
    *dir(ensemble.RandomForestClassifier),
    *("named_estimators_", "classes_", "n_features_in_", "feature_names_in_"),
}


def members():
    """Yield each public method and property that dstack defines, once."""
    for cls in CLASSES.values():
        for name in dir(cls):
            member = getattr(cls, name)
            function = member.fget if isinstance(member, property) else member
            if name[0] != "_" and inspect.isfunction(function):
                function = inspect.unwrap(function)
                if function.__module__.startswith("dstack."):
                    yield function.__qualname__, function


PUBLIC = TOP | dict(members())


def each(things):
    return pytest.mark.parametrize("name", things)


def parsed(name):
    return NumpyDocString(inspect.getdoc(PUBLIC[name]))


def examples(name):
    return doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), {}, name, None, None)


@each(PUBLIC)
def test_a_docstring_describes_exactly_the_parameters_with_their_defaults(name):
    signature = inspect.signature(PUBLIC[name])
    actual = [p for p in signature.parameters.values() if p.name != "self"]
    described = parsed(name)["Parameters"]
    assert [p.name.lstrip("*") for p in described] == [p.name for p in actual]
    for entry, parameter in zip(described, actual, strict=True):
        assert entry.type and entry.desc, entry.name
        _, _, default = entry.type.partition(", default=")
        # The y of `fit_transform` has a default only because scikit-learn's has.
        if (name, entry.name) != ("BaseStacking.fit_transform", "y"):
            assert (eval(default) if default else parameter.empty) == parameter.default, entry.name


@each(PUBLIC)
def test_a_docstring_has_all_its_sections(name):
    doc = parsed(name)
    assert len(doc["Summary"]) == 1
    assert not re.search(r"(?m)^\s*\$", inspect.getdoc(PUBLIC[name]))
    for section in ["Attributes", "See Also"] if name in CLASSES else ["Returns"]:
        assert doc[section], section
    if name in TOP or name.rpartition(".")[2] not in SCIKIT_LEARNS:
        assert any(example.want for example in examples(name).examples)


@pytest.mark.parametrize("name", ["StackingClassifier", "StackingRegressor"])
def test_a_stack_describes_every_attribute_that_it_can_have(name):
    described = {entry.name for entry in parsed(name)["Attributes"]}
    assert described == {a for a in dir(CLASSES[name]) if a.endswith("_") and a[0] != "_"}


@each([name for name in PUBLIC if examples(name).examples])
@pytest.mark.slow
def test_an_example_gives_the_output_that_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    runner, report = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE), []
    failed = runner.run(examples(name), out=report.append).failed
    plt.close("all")
    assert not failed, "".join(report)


def test_the_api_reference_lists_every_public_name():
    page = (Path(__file__).parent.parent / "docs" / "api.md").read_text("utf-8")
    assert sorted(re.findall(r"(?m)^   ([\w.]+)$", page)) == sorted(TOP)


def test_shared_text_is_skipped_where_python_has_removed_the_docstrings():
    def function():
        pass

    assert with_shared_text(function).__doc__ is None
