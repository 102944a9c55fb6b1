//! Card authorisation: holds that expire, daily limits, and an outside fraud check.

use std::time::{Duration, SystemTime};

use twinlog::{App, CallLimits, Channel, Result, SortedTable, Table, Timer, Tx, reject, require};

pub use crate::messages::cards::{Authorise, Capture, Card, Expire, Fund, Hold, Settled};

/// Cards, by number.
pub const CARDS: Table<u64, Card> = Table::new("cards");
/// Open holds, by card and reference.
pub const HOLDS: SortedTable<(u64, String), Hold> = SortedTable::new("holds");
/// One timer for each open hold.
pub const EXPIRIES: Timer<(u64, String), Expire> = Timer::new("expiries");
/// One message for each hold that ends.
pub const SETTLEMENTS: Channel<Settled> = Channel::new("settlements");

const RISK_MAX: u32 = 80;
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// The application. `score` asks the fraud service for a request's risk.
pub fn app<F>(score: impl Fn(&Authorise) -> F + Send + Sync + 'static) -> App
where
    F: Future<Output = Result<u32>> + Send + 'static,
{
    let fraud_check = move |request: Authorise| {
        let risk = score(&request);
        async move { Ok(Authorise { risk: Some(risk.await?), ..request }) }
    };
    App::new("cards")
        .table(CARDS)
        .table(HOLDS)
        .channel(SETTLEMENTS)
        .on(fund)
        .transform_async(CallLimits { deadline: Duration::from_secs(2), concurrency: 2000 }, fraud_check)
        .on(authorise)
        .on(|tx, Capture { card, reference, amount }| settle(tx, (card, reference), amount))
        .timer(EXPIRIES, |tx, Expire { card, reference }| settle(tx, (card, reference), 0))
        .partition(|input: &Fund| input.card)
        .partition(|input: &Authorise| input.card)
        .partition(|input: &Capture| input.card)
        .partition(|input: &Expire| input.card)
}

/// Stands in for a fraud service, which answers after 50 ms and distrusts casinos.
pub fn pretend_to_score(request: &Authorise) -> impl Future<Output = Result<u32>> + use<> {
    let risk = if request.merchant.contains("casino") { 95 } else { 5 };
    async move {
        tokio::time::sleep(Duration::from_millis(50)).await;
        Ok(risk)
    }
}

fn fund(tx: &mut Tx, input: Fund) -> Result<Card> {
    let mut card = tx.get(CARDS, &input.card)?.unwrap_or_default();
    require(input.amount >= 0 && input.daily_limit >= 0, "invalid-amount")?;
    // What is held may come back, so it must fit too.
    input.amount.checked_add(card.available + card.held).ok_or(reject("overflow"))?;
    card.available += input.amount;
    card.daily_limit = input.daily_limit;
    tx.put(CARDS, &input.card, &card);
    Ok(card)
}

fn authorise(tx: &mut Tx, request: Authorise) -> Result<Card> {
    let Authorise { card: number, reference, amount, merchant, risk, hold_seconds } = request;
    let mut card = tx.get(CARDS, &number)?.ok_or(reject("unknown-card"))?;
    let today = tx.time().duration_since(SystemTime::UNIX_EPOCH)?.as_secs() / DAY.as_secs();
    if card.day != today {
        (card.day, card.authorised) = (today, 0);
    }
    let key = (number, reference.clone());
    require(amount > 0, "invalid-amount")?;
    require(tx.get(HOLDS, &key)?.is_none(), "duplicate-reference")?;
    require(risk <= Some(RISK_MAX), "suspected-fraud")?;
    require(amount <= card.daily_limit - card.authorised, "over-daily-limit")?;
    require(amount <= card.available, "insufficient-funds")?;

    card.available -= amount;
    card.held += amount;
    card.authorised += amount;
    tx.put(CARDS, &number, &card);
    tx.put(HOLDS, &key, &Hold { amount, merchant });
    let hold_time = hold_seconds.map_or(7 * DAY, |seconds| Duration::from_secs(seconds.into()));
    tx.set_timer(EXPIRIES, &key, tx.time() + hold_time, &Expire { card: number, reference });
    Ok(card)
}

/// Ends a hold. The merchant gets `captured`, and the card gets the rest back.
fn settle(tx: &mut Tx, key: (u64, String), captured: i64) -> Result<Card> {
    let Hold { amount, merchant } = tx.get(HOLDS, &key)?.ok_or(reject("unknown-hold"))?;
    require((0..=amount).contains(&captured), "invalid-amount")?;
    let mut card = tx.get(CARDS, &key.0)?.unwrap_or_default();
    card.held -= amount;
    card.available += amount - captured;
    tx.put(CARDS, &key.0, &card);
    tx.delete(HOLDS, &key);
    tx.cancel_timer(EXPIRIES, &key);
    tx.send(
        SETTLEMENTS,
        &Settled { card: key.0, reference: key.1, merchant, captured, released: amount - captured },
    );
    Ok(card)
}
