//! An order book with price-time priority, and a channel of market data.

use twinlog::{App, Channel, Result, SortedTable, Table, Tx, reject, require};

pub use crate::messages::book::{Cancel, Market, Place, Placed, Quote, Resting, Side, Trade};

/// Symbol, side, rank and order. On each side the best price has the lowest rank, so the first row trades first.
pub type Priority = (String, u64, i64, u64);

/// Resting orders, in the order in which they trade.
pub const QUEUE: SortedTable<Priority, Resting> = SortedTable::new("queue");
/// The same orders, by symbol and number.
pub const ORDERS: Table<(String, u64), Resting> = Table::new("orders");
/// Each symbol's count of orders.
pub const MARKETS: Table<String, Market> = Table::new("markets");
/// Trades and quotes share one channel, so a reader sees them in order and can keep a copy of the book.
pub const TRADES: Channel<Trade> = Channel::new("market-data");
/// See [`TRADES`].
pub const QUOTES: Channel<Quote> = Channel::new("market-data");

/// The application.
pub fn app() -> App {
    App::new("book")
        .table(QUEUE)
        .table(ORDERS)
        .table(MARKETS)
        .channel(TRADES)
        .channel(QUOTES)
        .on(place)
        .on(cancel)
        .partition(|input: &Place| input.symbol.clone())
        .partition(|input: &Cancel| input.symbol.clone())
}

fn place(tx: &mut Tx, input: Place) -> Result<Placed> {
    let (side, Place { symbol, price, quantity, .. }) = (input.side(), input);
    require(side != Side::Unspecified, "no-side")?;
    require(price > 0 && quantity > 0, "invalid-order")?;
    let order = tx.get(MARKETS, &symbol)?.unwrap_or_default().last_order + 1;
    tx.put(MARKETS, &symbol, &Market { last_order: order });

    let (other_side, mut left) = (if side == Side::Buy { Side::Sell } else { Side::Buy }, quantity);
    while left > 0 {
        let best = tx.scan_prefix(QUEUE, &(symbol.clone(), other_side as u64)).next().transpose()?;
        let Some(((.., maker), resting)) =
            best.filter(|((_, _, best, _), _)| *best <= rank(other_side, price))
        else {
            rest(tx, &symbol, order, Resting { side: side.into(), price, quantity: left });
            break;
        };
        let traded = left.min(resting.quantity);
        tx.send(
            TRADES,
            &Trade { symbol: symbol.clone(), price: resting.price, quantity: traded, maker, taker: order },
        );
        rest(tx, &symbol, maker, Resting { quantity: resting.quantity - traded, ..resting });
        left -= traded;
    }
    Ok(Placed { order, filled: quantity - left })
}

/// Replies with what was left of the order.
fn cancel(tx: &mut Tx, Cancel { symbol, order }: Cancel) -> Result<Resting> {
    let resting = tx.get(ORDERS, &(symbol.clone(), order))?.ok_or(reject("unknown-order"))?;
    rest(tx, &symbol, order, Resting { quantity: 0, ..resting });
    Ok(resting)
}

fn rank(side: Side, price: i64) -> i64 {
    if side == Side::Buy { -price } else { price }
}

/// Puts what is left of an order in the book, or takes the order out if that is nothing.
fn rest(tx: &mut Tx, symbol: &str, order: u64, resting: Resting) {
    let id = (symbol.to_owned(), order);
    let priority = (symbol.to_owned(), resting.side as u64, rank(resting.side(), resting.price), order);
    if resting.quantity > 0 {
        tx.put(QUEUE, &priority, &resting);
        tx.put(ORDERS, &id, &resting);
    } else {
        tx.delete(QUEUE, &priority);
        tx.delete(ORDERS, &id);
    }
    tx.send(QUOTES, &Quote { symbol: id.0, order, resting: Some(resting) });
}
