//! The card and order book examples, tested as their author would.

use std::time::Duration;

use twinlog::Harness;
use twinlog_examples::{
    book::{self, Cancel, Place, Placed, Side, TRADES},
    cards::{self, Authorise, CARDS, Capture, Fund, SETTLEMENTS},
};

const HOUR: Duration = Duration::from_secs(3600);

fn funded_card() -> Harness {
    let mut test = Harness::new(cards::app(cards::pretend_to_score));
    test.send(&Fund { card: 1, amount: 1000, daily_limit: 300 });
    test
}

fn authorise(test: &mut Harness, reference: &str, amount: i64, merchant: &str) -> String {
    let request = Authorise {
        card: 1,
        reference: reference.into(),
        amount,
        merchant: merchant.into(),
        risk: Some(0),
        hold_seconds: None,
    };
    test.send(&request).reason().into()
}

#[test]
fn a_hold_expires_unless_it_is_captured() {
    let mut test = funded_card();
    authorise(&mut test, "a", 100, "shop");
    authorise(&mut test, "b", 50, "shop");
    test.advance(167 * HOUR);
    test.send(&Capture { card: 1, reference: "a".into(), amount: 70 });
    assert_eq!(test.get(CARDS, &1).unwrap().available, 880);
    test.advance(HOUR);
    let settled: Vec<_> =
        test.outputs(SETTLEMENTS).iter().map(|settled| (settled.captured, settled.released)).collect();
    assert_eq!((settled, test.get(CARDS, &1).unwrap().available), (vec![(70, 30), (0, 50)], 930));
}

#[test]
fn the_daily_limit_starts_afresh_at_midnight_and_the_fraud_check_has_the_last_word() {
    let mut test = funded_card();
    assert_eq!(authorise(&mut test, "a", 1, "casino"), "suspected-fraud");
    assert_eq!(authorise(&mut test, "a", 300, "shop"), "");
    test.advance(23 * HOUR);
    assert_eq!(authorise(&mut test, "b", 1, "shop"), "over-daily-limit");
    test.advance(HOUR);
    assert_eq!(authorise(&mut test, "b", 1, "shop"), "");
}

#[test]
fn orders_trade_by_price_and_then_by_time() {
    let mut test = Harness::new(book::app());
    let place = |symbol: &str, side: Side, price, quantity| Place {
        symbol: symbol.into(),
        side: side.into(),
        price,
        quantity,
    };
    for price in [10, 11, 11, 9, 11] {
        test.send(&place("A", Side::Buy, price, 5));
    }
    test.send(&place("AB", Side::Buy, 50, 5));
    test.send(&Cancel { symbol: "A".into(), order: 3 });
    let placed = test.send(&place("A", Side::Sell, 10, 20)).reply().unwrap();
    assert_eq!(placed, Some(Placed { order: 6, filled: 15 }));
    test.send(&place("A", Side::Buy, 12, 2));
    let trades: Vec<_> =
        test.outputs(TRADES).iter().map(|trade| (trade.maker, trade.price, trade.quantity)).collect();
    assert_eq!(trades, [(2, 11, 5), (5, 11, 5), (1, 10, 5), (6, 10, 2)]);
}
