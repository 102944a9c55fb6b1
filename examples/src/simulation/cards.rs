//! Card authorisation.

use std::{collections::BTreeMap, future::ready};

use twinlog::{
    fail,
    proptest::{prelude::*, sample::select},
    sim::{Model, Simulation},
};

use super::check;
use crate::cards::{self, Authorise, CARDS, Capture, EXPIRIES, Fund, HOLDS, SETTLEMENTS};

const DAILY_LIMIT: i64 = 1500;

/// Holds last a second at most, so that they expire amid the faults. The fraud service is now and then down.
pub fn simulation() -> Simulation {
    let app = cards::app(|request| {
        ready(match request.merchant.as_str() {
            "unknown" => Err(fail("fraud.unavailable", "the service is down")),
            merchant => Ok(if merchant == "casino" { 95 } else { 5 }),
        })
    });
    let (card, reference) = (1..4u64, || select(&["a", "b", "c"][..]).prop_map(String::from));
    let merchant = prop_oneof![30 => Just("shop"), 3 => Just("casino"), 1 => Just("unknown")];
    let authorise =
        (card.clone(), reference(), 0..60i64, merchant).prop_map(|(card, reference, amount, merchant)| {
            Authorise {
                card,
                reference,
                amount,
                merchant: merchant.into(),
                risk: None,
                hold_seconds: Some(card as u32 % 2),
            }
        });
    let capture = (card.clone(), reference(), 0..40i64).prop_map(|(card, reference, amount)| Capture {
        card,
        reference,
        amount,
    });
    Simulation::new(app)
        .input(
            2,
            (card, 0..200i64).prop_map(|(card, amount)| Fund { card, amount, daily_limit: DAILY_LIMIT }),
        )
        .input(6, authorise)
        .input(2, capture)
        .invariant(money_is_kept)
        .invariant(only_open_holds_have_timers)
}

/// What was funded is available, held or captured. No card is overdrawn or over its limit, and no casino is paid.
fn money_is_kept(model: &Model) -> Result<(), String> {
    let (mut unspent, mut held) = (BTreeMap::<u64, i64>::new(), BTreeMap::<u64, i64>::new());
    model.inputs::<Fund>().for_each(|fund| *unspent.entry(fund.card).or_default() += fund.amount);
    model
        .outputs(SETTLEMENTS)
        .for_each(|settled| *unspent.entry(settled.card).or_default() -= settled.captured);
    for ((card, _), hold) in model.rows(HOLDS) {
        *held.entry(card).or_default() += hold.amount;
        check(hold.merchant == "shop", || format!("{hold:?} passed the fraud check"))?;
    }
    model.rows(CARDS).try_for_each(|(number, card)| {
        let (unspent, held) = (unspent[&number], held.get(&number).copied().unwrap_or(0));
        let is_sound = card.available >= 0 && card.authorised <= DAILY_LIMIT;
        check(is_sound && (card.available, card.held) == (unspent - held, held), || {
            format!("card {number} is {card:?}, with {unspent} unspent and {held} in holds")
        })
    })
}

fn only_open_holds_have_timers(model: &Model) -> Result<(), String> {
    model.timers(EXPIRIES).try_for_each(|(key, _)| {
        check(model.get(HOLDS, &key).is_some(), || format!("{key:?} has a timer and no hold"))
    })
}
