//! Holds planned queries between GetFlightInfo and DoGet.
//!
//! Tickets are the server's, not a connection's, since a client may fetch over another connection.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bytes::Bytes;

pub const LIFETIME: Duration = Duration::from_secs(300);
/// Past this the oldest ticket goes: clients read at once, so that is the one most likely to be abandoned.
const MAX_UNREAD: usize = 1024;

pub struct Tickets<T> {
    issued: u64,
    /// A key is a serial number, which sorts the tickets by age, and then a secret.
    unread: BTreeMap<Bytes, (Instant, T)>,
}

impl<T> Default for Tickets<T> {
    fn default() -> Self {
        Self { issued: 0, unread: BTreeMap::new() }
    }
}

impl<T> Tickets<T> {
    pub fn issue(&mut self, now: Instant, value: T) -> Bytes {
        if self.unread.len() >= MAX_UNREAD {
            self.unread.pop_first();
        }
        self.issued += 1;
        let ticket = Bytes::from([&self.issued.to_be_bytes()[..], uuid::Uuid::new_v4().as_bytes()].concat());
        self.unread.insert(ticket.clone(), (now + LIFETIME, value));
        ticket
    }

    /// Takes on a ticket that an earlier server issued.
    pub fn honour(&mut self, now: Instant, ticket: Bytes, value: T) {
        self.issued = self.issued.max(ticket.first_chunk().map_or(0, |&serial| u64::from_be_bytes(serial)));
        self.unread.insert(ticket, (now + LIFETIME, value));
    }

    /// A ticket works once.
    pub fn redeem(&mut self, ticket: &[u8]) -> Option<T> {
        self.unread.remove(ticket).map(|(_, value)| value)
    }

    pub fn expire(&mut self, now: Instant) {
        self.unread.retain(|_, (deadline, _)| *deadline > now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_works_once_and_only_in_its_lifetime() {
        let (start, mut tickets) = (Instant::now(), Tickets::default());
        let old = tickets.issue(start, "old");
        let new = tickets.issue(start + LIFETIME / 2, "new");
        tickets.expire(start + LIFETIME);
        assert_eq!([&old, &new, &new].map(|ticket| tickets.redeem(ticket)), [None, Some("new"), None]);
    }

    #[test]
    fn the_oldest_unread_ticket_makes_room() {
        let (now, mut tickets) = (Instant::now(), Tickets::default());
        let issued: Vec<_> = (0..=MAX_UNREAD).map(|number| tickets.issue(now, number)).collect();
        assert_eq!([0, 1, MAX_UNREAD].map(|number| tickets.redeem(&issued[number])), [None, Some(1), Some(MAX_UNREAD)]);
    }
}
