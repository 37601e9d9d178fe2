"""Parsing of numbers and dates in common locale formats."""

from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serupa.indexer.metadata.value_parser import ValueFormat, add_seconds, parse_value


@pytest.mark.parametrize(
    ("expected_value", "texts"),
    [
        (
            11.9,
            [
                "11.9",
                "11.90",
                "11,90",
                "€ 11,90",
                "11,90 EUR",
                "$11.90",
                "011.9",
                "11.9 cm",
                "1.19E+01",
            ],
        ),
        (1234567.5, ["1,234,567.50", "1.234.567,5", "1 234 567,50", "1'234'567.5", "12,34,567.5"]),
        (-0.5, ["-0.5", "\u22120,5", "-.5", "-$0.50", "$-0.50", "-0.500"]),
        (1950, ["1950", "c. 1950", "ca 1950", "1950,-", "1950.0", "Rp 1.950,00", "1\xa0950"]),
    ],
)
def test_number_formats_are_parsed(expected_value, texts):
    assert {text: parse_value(text)[2:4] for text in texts} == dict.fromkeys(
        texts, (expected_value, expected_value)
    )


def test_date_formats_are_parsed():
    texts = ["2024/3/25", "25.3.2024", "25/03/2024", "3/25/2024", "25 March 2024", "Mar 25th, 2024"]
    texts += [
        "25-Mar-2024",
        "25. März 2024",
        "25 Maret 2024",
        "2024-03-25T00:00:00Z",
        "3/25/2024 12:00 AM",
    ]
    expected_value = parse_value("2024-03-25").primary_value
    assert {text: parse_value(text)[2:4] for text in texts} == dict.fromkeys(
        texts, (expected_value, expected_value)
    )
    assert parse_value("March 2024") == parse_value("2024-03") == parse_value("03/2024")


def test_ambiguous_text_has_both_values():
    assert parse_value("1.234")[:4] == (ValueFormat.AMBIGUOUS_DECIMAL_MARK, "", 1.234, 1234)
    assert parse_value("Rp 150,000")[:4] == (ValueFormat.AMBIGUOUS_DECIMAL_MARK, "rp", 150_000, 150)
    april, march = (parse_value(text).primary_value for text in ("2024-04-03", "2024-03-04"))
    assert parse_value("03/04/2024")[:4] == (ValueFormat.AMBIGUOUS_DATE_ORDER, "", april, march)
    assert {parse_value(text).value_format for text in ("3/4/24", "5-Mar-24")} == {
        ValueFormat.TWO_DIGIT_YEAR
    }


@pytest.mark.parametrize(
    "text",
    ["AB123", "1950-1960", "2024-02-30", "1,2,3", "12 Main", "nan", "1234567890123456789", "12."],
)
def test_other_text_is_neither_a_number_nor_a_date(text):
    assert parse_value(text).value_format is ValueFormat.TEXT


@given(st.lists(st.datetimes(datetime(1000, 1, 1)), min_size=2, max_size=2))
def test_parsed_dates_preserve_order(timestamps):
    first, second = (timestamp.replace(microsecond=0) for timestamp in timestamps)
    first_value, second_value = (
        parse_value(str(timestamp)).primary_value for timestamp in (first, second)
    )
    assert (first_value < second_value, first_value == second_value) == (
        first < second,
        first == second,
    )
    month = parse_value(str(first)[:7])
    assert (
        first.year
        <= month.primary_value
        <= first_value
        < add_seconds(month.primary_value, month.duration_seconds)
        <= first.year + 1
    )


@given(st.text("0123456789.,-/: 'emaT€%\u0663", max_size=14))
def test_parsing_never_raises(text):
    parsed_value = parse_value(text)
    assert (parsed_value.primary_value is None) == (
        parsed_value.value_format in (ValueFormat.TEXT, ValueFormat.TWO_DIGIT_YEAR)
    )
