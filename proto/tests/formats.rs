//! The packed formats and keys.

use proptest::{collection::vec, option, prelude::*, sample::select};
use twinlog_proto::{
    Op, Outcome, content_hash,
    key::Key,
    packed::{Answer, Input, Packed, Typed},
    running_hash,
};

fn packed<'a>(records: &[impl Packed<'a>]) -> Vec<u8> {
    let mut bytes = Vec::new();
    records.iter().for_each(|record| record.pack(&mut bytes));
    bytes
}

/// Stored data depends on these bytes.
#[test]
fn the_stored_forms_are_fixed() {
    let ops = [
        Op::Source { name: "s", first_seq: 300 },
        Op::Input(Input { type_id: 1, key: "", payload: b"p" }),
        Op::Put { table: 7, key: &1787u64.to_bytes(), value: b"v" },
        Op::Delete { table: 7, key: &("a".to_owned(), -1i64).to_bytes() },
        Op::Output { channel: 1, message: Typed { type_id: 4, payload: b"o" } },
        Op::Outcome { outcome: Outcome::Rejected, reason: "no" },
    ];
    let expected = b"\x01\x01s\xac\x02\x02\x01\x00\x01p\x03\x07\x03\x02\x06\xfb\x01v\
        \x04\x07\x0ab\x00\x7f\xff\xff\xff\xff\xff\xff\xff\x05\x01\x04\x01o\x06\x01\x02no";
    assert_eq!(packed(&ops), expected);
    assert_eq!(running_hash(0, content_hash("ledger.Deposit", b"\x08\x01")), 10_145_736_242_184_299_741);
}

proptest! {
    #[test]
    fn answers_come_back_as_packed(
        outcome in select(&Outcome::ALL[..]),
        fingerprint: u32,
        reason: String,
        reply in option::of((any::<u32>(), vec(any::<u8>(), 0..300))),
        first_txn: Option<u64>,
    ) {
        let reply = reply.as_ref().map(|(type_id, payload)| Typed { type_id: *type_id, payload });
        let answers = [Answer { outcome, fingerprint, reason: &reason, reply, first_txn }; 2];
        let bytes = packed(&answers);
        prop_assert_eq!(Answer::all(&bytes).collect::<Result<Vec<_>, _>>().unwrap(), answers);
    }

    #[test]
    fn what_unpacks_from_arbitrary_bytes_packs_to_the_same_records(bytes in vec(prop_oneof![0..9u8, any::<u8>()], 0..60)) {
        macro_rules! check {
            ($($record:ident),*) => {$(
                let records: Vec<_> = $record::all(&bytes).flatten().collect();
                let again = packed(&records);
                prop_assert_eq!($record::all(&again).collect::<Result<Vec<_>, _>>().unwrap(), records);
            )*};
        }
        check!(Op, Input, Answer, Typed);
        if let Ok(key) = <(u64, String, i64)>::decode(&mut &bytes[..]) {
            prop_assert_eq!(Key::decode(&mut &key.to_bytes()[..]), Ok(key));
        }
    }

    #[test]
    fn keys_come_back_and_sort_as_their_values(keys in vec(("[a\0é]{0,2}", any::<u64>(), 0..64u32, any::<i64>()), 2)) {
        let [a, b] = [&keys[0], &keys[1]].map(|(text, number, shift, signed)| (text.clone(), number >> shift, *signed));
        prop_assert_eq!(a.to_bytes().cmp(&b.to_bytes()), a.cmp(&b));
        prop_assert_eq!(a.2.to_bytes().cmp(&b.2.to_bytes()), a.2.cmp(&b.2));
        prop_assert_eq!(Key::decode(&mut &a.to_bytes()[..]), Ok(a));
    }
}
