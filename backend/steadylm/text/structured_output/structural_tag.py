"""XGrammar's structural tags: free text in which a trigger starts a tag, whose content has a format of its own."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Union

import msgspec

from steadylm.system.errors import short_repr
from steadylm.text.structured_output.argument_grammar import ArgumentGrammar
from steadylm.text.structured_output.guides import guide_to_lark
from steadylm.text.structured_output.json_schema.prepare import prepare_schema
from steadylm.text.structured_output.lark import EMPTY, LarkBuilder, one_of, optional, repeated, sequence, text_without
from steadylm.text.tool_parsers.formats import TOOL_PARSERS
from steadylm.text.tool_parsers.syntax import TaggedArguments

_Marker = Annotated[str, msgspec.Meta(min_length=1)]
_NOT_EMPTY = msgspec.Meta(min_length=1)
_XML_STYLES = {"qwen_xml": "qwen3_xml", "minimax_xml": "minimax_m2", "deepseek_xml": "deepseek_v32", "glm_xml": "glm"}


class _Format(msgspec.Struct, tag_field="type", forbid_unknown_fields=True):
    pass


class _ConstString(_Format, tag="const_string"):
    value: str


class _JsonSchema(_Format, tag="json_schema"):
    json_schema: dict[str, Any] | bool
    style: Literal["json", "qwen_xml", "minimax_xml", "deepseek_xml", "glm_xml"] = "json"


class _QwenXmlParameters(_Format, tag="qwen_xml_parameter"):
    json_schema: dict[str, Any] | bool


class _Regex(_Format, tag="regex"):
    pattern: str


class _Grammar(_Format, tag="grammar"):
    grammar: str


class _AnyText(_Format, tag="any_text"):
    excludes: list[_Marker] = []


class _Sequence(_Format, tag="sequence"):
    elements: Annotated[list["_AnyFormat"], _NOT_EMPTY]


class _Or(_Format, tag="or"):
    elements: Annotated[list["_AnyFormat"], _NOT_EMPTY]


class _Optional(_Format, tag="optional"):
    content: "_AnyFormat"


class _Star(_Format, tag="star"):
    content: "_AnyFormat"


class _Plus(_Format, tag="plus"):
    content: "_AnyFormat"


class _Repeat(_Format, tag="repeat"):
    content: "_AnyFormat"
    min: Annotated[int, msgspec.Meta(ge=0)]
    max: Annotated[int, msgspec.Meta(ge=-1)]
    """-1 means no limit."""


class _Tag(_Format, tag="tag"):
    begin: str
    content: "_AnyFormat"
    end: str | Annotated[list[str], _NOT_EMPTY]

    @property
    def ends(self) -> list[str]:
        return [self.end] if isinstance(self.end, str) else self.end


class _TriggeredTags(_Format, tag="triggered_tags"):
    triggers: Annotated[list[_Marker], _NOT_EMPTY]
    tags: Annotated[list[_Tag], _NOT_EMPTY]
    at_least_one: bool = False
    """The output must then start with a tag."""
    stop_after_first: bool = False
    excludes: list[_Marker] = []


class _TagsWithSeparator(_Format, tag="tags_with_separator"):
    tags: Annotated[list[_Tag], _NOT_EMPTY]
    separator: str
    at_least_one: bool = False
    stop_after_first: bool = False


_AnyFormat = Union[  # noqa: UP007
    _ConstString, _JsonSchema, _QwenXmlParameters, _Regex, _Grammar, _AnyText, _Sequence, _Or,
    _Optional, _Star, _Plus, _Repeat, _Tag, _TriggeredTags, _TagsWithSeparator,
]  # fmt: skip


class _Structure(msgspec.Struct, forbid_unknown_fields=True):
    begin: str
    schema: dict[str, Any]
    end: str


class _StructuralTag(msgspec.Struct, forbid_unknown_fields=True):
    """It has either `format`, or the older `structures` and `triggers`."""

    type: Literal["structural_tag"] = "structural_tag"
    format: _AnyFormat | None = None
    structures: list[_Structure] = []
    triggers: list[_Marker] = []


def structural_tag_rule(lark: LarkBuilder, text: str) -> str:
    """Raises ValueError."""
    tag = msgspec.json.decode(text, type=_StructuralTag)
    if tag.format and not (tag.structures or tag.triggers):
        root = tag.format
    elif tag.structures and tag.triggers and not tag.format:
        tags = [_Tag(each.begin, _JsonSchema(each.schema), each.end) for each in tag.structures]
        root = _TriggeredTags(tag.triggers, tags)
    else:
        raise ValueError("it needs either a format, or structures and triggers")
    return lark.rule(_Converter(lark).convert(root, then=[]))


_Following = Sequence[str] | None
"""The fixed strings of which one comes next. Empty at the end of the output, and None if no fixed string is next."""


class _Converter:
    """Each method's expression matches a format and also what follows it, so that free text can include its end."""

    def __init__(self, lark: LarkBuilder) -> None:
        self._lark = lark

    def convert(self, element: _AnyFormat, then: _Following) -> str:
        match element:
            case _AnyText(excludes):
                return self._free_text(excludes, then)
            case _TriggeredTags():
                return self._triggered_tags(element, then)
            case _Sequence(elements):
                return self._sequence(elements, then)
            case _Or(elements):
                return one_of(self.convert(each, then) for each in elements)
            case _Optional(content):
                return one_of([self.convert(content, then), self._strings(then)])
            case _Tag():
                return self._tag(element, element.begin, then)
            case _:
                return sequence(self._self_delimiting(element), self._strings(then))

    def _self_delimiting(self, element: _AnyFormat) -> str:
        lark = self._lark
        match element:
            case _ConstString(value):
                return lark.marker(lark.before_eos(value))
            case _JsonSchema(schema, style):
                return self._schema(schema, style)
            case _QwenXmlParameters(schema):
                return self._schema(schema, "qwen_xml")
            case _Regex(pattern):
                return lark.subgrammar(guide_to_lark("regex", pattern))
            case _Grammar(grammar):
                return lark.subgrammar(guide_to_lark("ebnf_grammar", grammar))
            case _Star(content) | _Plus(content):
                return repeated(self.convert(content, None), low=int(isinstance(element, _Plus)))
            case _Repeat(content, low, high):
                return repeated(self.convert(content, None), low, None if high < 0 else high)
        assert isinstance(element, _TagsWithSeparator)
        tag = lark.rule(one_of(self.convert(each, None) for each in element.tags))
        more = "" if element.stop_after_first else repeated(sequence(lark.marker(element.separator), tag))
        return sequence(tag, more) if element.at_least_one else optional(tag, more)

    def _schema(self, schema: dict[str, Any] | bool, style: str) -> str:
        """No parser takes a tag's output apart to validate it, so the schema has to be enforced in full."""
        enforced = prepare_schema({} if schema is True else schema, strict=True).enforced
        if style == "json":
            return self._lark.json(enforced)
        tags = (tool_format := TOOL_PARSERS[_XML_STYLES[style]]).syntaxes[0].body
        assert isinstance(tags, TaggedArguments)
        self._lark.markers.update(tool_format.markers)
        return ArgumentGrammar(self._lark, enforced).tagged(tags)

    def _sequence(self, elements: list[_AnyFormat], then: _Following) -> str:
        """Converts the elements from the last to the first.

        If an element starts with a fixed string, that string becomes `then` for the element before it, and is matched
        there. For example, in `any_text, const_string("Sum:"), regex`, the first expression matches through "Sum:".
        """
        expressions: list[str] = []
        for index, element in reversed(list(enumerate(elements))):
            if index and isinstance(element, _Tag) and element.begin:
                expression, then = self._tag(element, "", then), [element.begin]
            elif index and isinstance(element, _ConstString) and element.value:
                expression, then = self._strings(then), [element.value]
            else:
                expression, then = self.convert(element, then), None
            expressions.insert(0, expression)
        return sequence(*expressions)

    def _tag(self, tag: _Tag, begin: str, then: _Following) -> str:
        """`begin` is as much of the tag's beginning as has not been matched yet."""
        if not any(tag.ends):
            return sequence(self._lark.marker(begin), self.convert(tag.content, then))
        return sequence(self._lark.marker(begin), self.convert(tag.content, tag.ends), self._strings(then))

    def _triggered_tags(self, element: _TriggeredTags, then: _Following) -> str:
        lark = self._lark
        for tag in element.tags:
            if sum(map(tag.begin.startswith, set(element.triggers))) != 1:
                raise ValueError(
                    f"the tag that begins with {short_repr(tag.begin)} must start with exactly one trigger"
                )
            lark.markers.add(tag.begin)
        after_text = []
        for trigger in element.triggers:
            tags = [tag for tag in element.tags if tag.begin.startswith(trigger)]
            if not tags:
                raise ValueError(f"no tag begins with the trigger {short_repr(trigger)}")
            rests = one_of(self._tag(tag, tag.begin.removeprefix(trigger), None) for tag in tags)
            after_text.append(sequence(lark.lazy_terminal(text_without(element.excludes), lark.marker(trigger)), rests))
        first = one_of(self.convert(tag, None) for tag in element.tags) if element.at_least_one else ""
        if element.stop_after_first and element.at_least_one:
            return sequence(first, self._strings(then))
        text_and_tag, last_text = lark.rule(one_of(after_text)), self._free_text(element.excludes, then)
        if element.stop_after_first:
            return one_of([sequence(text_and_tag, self._strings(then)), last_text])
        return sequence(first, repeated(text_and_tag), last_text)

    def _free_text(self, excludes: list[str], then: _Following) -> str:
        if then is None:
            raise ValueError("free text must be followed by a fixed string, or come last")
        lark, ends = self._lark, [self._lark.before_eos(each) for each in then]
        text = text_without(excludes)
        closed = [lark.lazy_terminal(text, lark.marker(end)) for end in ends if end]
        return one_of([*closed, *([] if ends and all(ends) else [optional(lark.terminal(text))])])

    def _strings(self, strings: _Following) -> str:
        return one_of(self._lark.marker(self._lark.before_eos(each)) for each in strings) if strings else EMPTY
