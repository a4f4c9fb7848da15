//! Text that spells a time. One moment has many spellings, and their order as text is not that of the moments.

use std::cmp::Ordering;

use chrono::{DateTime, FixedOffset, NaiveDate, NaiveDateTime, NaiveTime};

/// ISO 8601, with or without seconds.
const FORMATS: [(&str, &str); 2] = [("%FT%T%.f", "%FT%T%.f%#z"), ("%FT%R", "%FT%R%#z")];

pub(super) enum Time {
    Local(NaiveDateTime),
    Zoned(DateTime<FixedOffset>),
}

impl Time {
    /// A date stands for its midnight.
    pub fn parse(text: &str) -> Option<Self> {
        const LONGEST_BYTES: usize = "2024-03-01T08:00:00.123456789 +01:00".len();
        if text.len() > LONGEST_BYTES || text.as_bytes().get(4) != Some(&b'-') {
            return None;
        }
        if let Ok(date) = NaiveDate::parse_from_str(text, "%F") {
            return Some(Self::Local(date.and_time(NaiveTime::MIN)));
        }
        let text = text.replace(" UTC", "Z");
        let text = if text.contains('T') { text } else { text.replacen(' ', "T", 1) };
        FORMATS.into_iter().find_map(|(local, zoned)| {
            let local = NaiveDateTime::parse_from_str(&text, local).map(Self::Local);
            local.or_else(|_| DateTime::parse_from_str(&text, zoned).map(Self::Zoned)).ok()
        })
    }

    /// A time that has no zone is taken to be in the other's.
    pub fn compare(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Zoned(own), Self::Zoned(other)) => own.cmp(other),
            _ => self.on_the_clock().cmp(&other.on_the_clock()),
        }
    }

    fn on_the_clock(&self) -> NaiveDateTime {
        match self {
            Self::Local(time) => *time,
            Self::Zoned(time) => time.naive_local(),
        }
    }
}

/// Whether it is a year or a month in ISO 8601, which sorts rightly among times as text.
pub(super) fn is_year_or_month(text: &str) -> bool {
    let is_number = |part: &str, digits: usize| part.len() == digits && part.bytes().all(|byte| byte.is_ascii_digit());
    let (year, month) = text.split_once('-').unwrap_or((text, "01"));
    is_number(year, 4) && is_number(month, 2)
}
