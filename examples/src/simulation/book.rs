//! The order book.

use std::collections::BTreeMap;

use twinlog::{
    proptest::{prelude::*, sample::select},
    sim::{Model, Simulation},
};

use super::check;
use crate::book::{self, Cancel, ORDERS, Place, QUEUE, QUOTES, Side, TRADES, Trade};

/// Orders at a few prices, so that many meet.
pub fn simulation() -> Simulation {
    let symbol = || select(&["A", "B"][..]).prop_map(String::from);
    let place = (symbol(), select(&[Side::Buy, Side::Sell][..]), 8..13i64, 1..9u64)
        .prop_map(|(symbol, side, price, quantity)| Place { symbol, side: side.into(), price, quantity });
    Simulation::new(book::app())
        .input(5, place)
        .input(1, (symbol(), 1..40u64).prop_map(|(symbol, order)| Cancel { symbol, order }))
        .invariant(market_data_tells_the_book)
        .invariant(trades_keep_priority)
}

fn market_data_tells_the_book(model: &Model) -> Result<(), String> {
    let mut told: BTreeMap<_, _> = model
        .outputs(QUOTES)
        .map(|quote| ((quote.symbol, quote.order), quote.resting.unwrap_or_default()))
        .collect();
    told.retain(|_, resting| resting.quantity > 0);
    let queued: BTreeMap<_, _> =
        model.rows(QUEUE).map(|((symbol, .., order), resting)| ((symbol, order), resting)).collect();
    check(told == queued && told == model.rows(ORDERS).collect(), || {
        format!("told {told:?}, but the book is {queued:?}")
    })
}

/// The book is not crossed, and no order that still rests was passed over by a trade.
fn trades_keep_priority(model: &Model) -> Result<(), String> {
    let sides: BTreeMap<_, _> = model
        .outputs(QUOTES)
        .map(|quote| ((quote.symbol, quote.order), quote.resting.unwrap_or_default().side))
        .collect();
    let mut best = BTreeMap::new();
    for ((symbol, _, _, order), resting) in model.rows(QUEUE) {
        best.entry((symbol, resting.side)).or_insert((order, resting));
    }
    for Trade { symbol, price, maker, taker, .. } in model.outputs(TRADES) {
        let side = sides[&(symbol.clone(), maker)];
        if let Some((order, resting)) = best.get(&(symbol, side)).filter(|(order, _)| *order < taker) {
            let is_better =
                if resting.side() == Side::Buy { resting.price > price } else { resting.price < price };
            let was_first = is_better || resting.price == price && *order < maker;
            check(!was_first, || format!("order {taker} traded with {maker}, and passed over {order}"))?;
        }
    }
    best.iter().filter(|((_, side), _)| *side == Side::Buy as i32).try_for_each(|((symbol, _), (_, bid))| {
        let ask = best.get(&(symbol.clone(), Side::Sell as i32));
        check(ask.is_none_or(|(_, ask)| bid.price < ask.price), || {
            format!("{symbol} is crossed at {}", bid.price)
        })
    })
}
