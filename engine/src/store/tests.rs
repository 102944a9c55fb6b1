use std::collections::BTreeMap;

use proptest::{collection::vec, option, prelude::*};

use super::*;

type Rows = BTreeMap<Vec<u8>, Vec<u8>>;

#[derive(Debug, Clone)]
enum Step {
    Change(u8, Option<usize>),
    ChangeAndUndo(u8, Option<usize>),
    Scan(u64),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let length = || option::weighted(0.7, 0..40usize);
    let step = prop_oneof![
        6 => (any::<u8>(), length()).prop_map(|(key, length)| Step::Change(key, length)),
        1 => (any::<u8>(), length()).prop_map(|(key, length)| Step::ChangeAndUndo(key, length)),
        2 => (0..3u64).prop_map(Step::Scan),
    ];
    vec(step, 0..800)
}

proptest! {
    #[test]
    fn rows_and_scans_agree_with_a_map(seed: u64, era in prop_oneof![Just(0), Just(u32::MAX / 2 - 2)], steps in steps()) {
        let (mut store, mut rows) = (Store { era, ..Store::new(seed, 2) }, Rows::new());
        let mut unseen = BTreeMap::<u64, Rows>::new();
        for (number, step) in steps.into_iter().enumerate() {
            let value = |length| vec![number as u8; length];
            match step {
                Step::Change(key, length) => {
                    store.change(1, &[key], length.map(value).as_deref());
                    rows.remove(&vec![key]);
                    rows.extend(length.map(|length| (vec![key], value(length))));
                }
                Step::ChangeAndUndo(key, length) => {
                    let mark = store.mark();
                    store.change(1, &[key], length.map(value).as_deref());
                    store.undo_to(mark);
                }
                Step::Scan(id) => {
                    let expected = unseen.entry(id).or_insert_with(|| {
                        store.start_scan(Caller::Client(id), Some(1).filter(|_| id > 0));
                        rows.clone()
                    });
                    let (puts, is_last) = store.continue_scan(Caller::Client(id), 100);
                    for put in Op::all(&puts) {
                        let Ok(Op::Put { table: 1, key, value }) = put else { panic!("{put:?}") };
                        prop_assert_eq!(expected.remove(key), Some(value.to_vec()));
                    }
                    if is_last {
                        store.end_scan(Caller::Client(id));
                        prop_assert_eq!(unseen.remove(&id), Some(Rows::new()));
                    }
                }
            }
        }
        for key in 0..=u8::MAX {
            prop_assert_eq!(store.get(1, &[key]), rows.get(&vec![key]).map(Vec::as_slice));
        }
    }
}
