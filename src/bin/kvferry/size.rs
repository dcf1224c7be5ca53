//! Sizes as people write them.
//!
//! The crates for this read a bare `G` as a power of 1000, or go through a float.

use indicatif::HumanBytes;

const EXAMPLE: &str = "write one such as 32GiB, 1.5T or 500MB";
const TOO_LARGE: &str = "it is too large: a size must be less than 2^64 bytes (16 EiB)";

/// Reads a size such as `32GiB`, `1.5T`, `500 gb` or `1_000`, exactly. What is left of a byte is dropped.
///
/// An error does not repeat the text, because clap prints that before it.
pub fn parse(text: &str) -> Result<u64, String> {
    let text = text.trim();
    if text.is_empty() {
        return Err(format!("the size is empty; {EXAMPLE}"));
    }
    if text.starts_with(['-', '\u{2212}']) {
        return Err("a size cannot be negative".into());
    }
    let text = text.strip_prefix('+').unwrap_or(text);
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (whole, fraction) = split_number(number.trim_end())?;
    let unit = bytes_in(unit)?;
    if unit == 1 && !fraction.is_empty() {
        return Err("a count of bytes has no decimal point; add a unit, or group digits as in 1_000".into());
    }

    // From the last digit to the first, so that any count of digits gives the exact result, rounded down.
    let fraction_bytes = fraction.iter().rev().fold(0, |rest, digit| (digit * unit + rest) / 10);
    let whole = whole.iter().try_fold(0u64, |sum, &digit| sum.checked_mul(10)?.checked_add(digit));
    let bytes = whole.and_then(|whole| whole.checked_mul(unit)?.checked_add(fraction_bytes)).ok_or(TOO_LARGE)?;
    if bytes == 0 && fraction.iter().any(|&digit| digit != 0) {
        return Err("it is less than one byte, but not 0".into());
    }
    Ok(bytes)
}

/// A size for people to read, such as `1.50 GiB`. It is rounded.
pub fn show(bytes: u64) -> String {
    HumanBytes(bytes).to_string()
}

/// The digits before the decimal point, and those after it.
fn split_number(number: &str) -> Result<(Vec<u64>, Vec<u64>), String> {
    if number.is_empty() {
        return Err(format!("a size starts with a number, in digits; {EXAMPLE}"));
    }
    if number.contains(',') {
        return Err("a comma is ambiguous; write a fraction as 1.5, and thousands as 1500 or 1_500".into());
    }
    match number.split_once('.') {
        None => Ok((digits(number)?, Vec::new())),
        Some((_, "")) => Err("a digit must follow the decimal point".into()),
        Some((_, fraction)) if fraction.contains('.') => {
            Err("it has more than one decimal point; group digits as in 1_000_000".into())
        }
        Some((whole, fraction)) => Ok((digits(whole)?, digits(fraction)?)),
    }
}

fn digits(text: &str) -> Result<Vec<u64>, String> {
    if text.starts_with('_') || text.ends_with('_') {
        return Err("an underscore must stand between digits, as in 1_000".into());
    }
    let value = |character: char| match character.to_digit(10) {
        Some(digit) => Ok(u64::from(digit)),
        None if character.is_whitespace() => Err("its number has a space in it; group digits as in 1_000".into()),
        None => Err(format!("{character:?} is not a digit; {EXAMPLE}")),
    };
    text.chars().filter(|&character| character != '_').map(value).collect()
}

fn bytes_in(unit: &str) -> Result<u64, String> {
    let lowercase = unit.to_ascii_lowercase();
    if matches!(lowercase.as_str(), "" | "b" | "byte" | "bytes") {
        return Ok(1);
    }
    for (prefix, power) in ['k', 'm', 'g', 't', 'p'].into_iter().zip(1..) {
        match lowercase.strip_prefix(prefix) {
            Some("b") => return Ok(1000u64.pow(power)),
            Some("" | "i" | "ib") => return Ok(1024u64.pow(power)),
            _ => {}
        }
    }
    Err(format!(
        "{unit:?} is not a unit; use B, or KB, MB, GB or TB for powers of 1000, or KiB, MiB, GiB or TiB for powers of \
         1024"
    ))
}

#[cfg(test)]
mod tests {
    use super::{parse, show};

    #[test]
    fn sizes_are_exact() {
        for (text, bytes) in [
            ("0", 0),
            ("0.0G", 0),
            ("+4096", 4096),
            ("1_000", 1000),
            ("12 bytes", 12),
            ("1k", 1024),
            ("1kB", 1000),
            ("3 Mi", 3_145_728),
            ("32GiB", 34_359_738_368),
            ("1.5T", 1_649_267_441_664),
            ("500 gb", 500_000_000_000),
            ("\t 2\u{a0}TB\r\n", 2_000_000_000_000),
            (".5KIB", 512),
            ("0.1K", 102),
            // Through a float, these three come out a byte or more wrong.
            ("4.35GB", 4_350_000_000),
            ("9007199254740993", 9_007_199_254_740_993),
            ("0.99999999999999999999999999999999999999999999K", 1023),
            ("18446744073709551615", u64::MAX),
            ("18446744.073709551615TB", u64::MAX),
        ] {
            assert_eq!(parse(text), Ok(bytes), "{text:?}");
        }
    }

    #[test]
    fn a_refusal_names_its_cause() {
        for (cause, texts) in [
            ("empty", &["", "  "][..]),
            ("negative", &["-1", "-0.5G", "\u{2212}3M"]),
            ("too large", &["18446744073709551616", "16777216T", "18446744.073709551616TB"]),
            ("starts with a number", &["NaN", "inf", "+Infinity", "GiB", "+"]),
            ("comma is ambiguous", &["1,5G", "1,000", "1,000.5M"]),
            ("has no decimal point", &["1.5", "1.000", "2.5B"]),
            ("more than one decimal point", &["1.000.000"]),
            ("must follow", &["1.G", "."]),
            ("space", &["1 000", "1 .5G"]),
            ("underscore", &["_1", "1_G", "_"]),
            ("not a digit", &["50%", "1'000", "\u{ff11}G", "++1"]),
            ("not a unit", &["1e9", "0x10", "1Gbit", "1G 2M", "1 G B", "1\u{e9}"]),
            ("less than one byte", &["0.0001K"]),
        ] {
            for text in texts {
                assert!(parse(text).is_err_and(|message| message.contains(cause)), "{text:?}: {:?}", parse(text));
            }
        }
    }

    #[test]
    fn what_is_shown_can_be_typed() {
        for bytes in [0, 1023, 1536, 32 << 30, 5 << 50] {
            assert_eq!(parse(&show(bytes)), Ok(bytes));
        }
    }
}
