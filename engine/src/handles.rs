//! The typed names of an application's tables, channels and timers.

use std::marker::PhantomData;

/// A table of rows of type `V`, by keys of type `K`. Declare it with [`App::table`](crate::App::table).
pub struct Table<K, V, const SORTED: bool = false> {
    name: &'static str,
    types: PhantomData<fn() -> (K, V)>,
}

/// A [`Table`] that can also be scanned in the order of its keys. Adding and removing rows costs more.
pub type SortedTable<K, V> = Table<K, V, true>;

/// A numbered stream of outputs. Declare it with [`App::channel`](crate::App::channel).
pub struct Channel<M> {
    name: &'static str,
    types: PhantomData<fn() -> M>,
}

/// Durable timers, one for each key of type `K`, that deliver an `M`. Declare them with
/// [`App::timer`](crate::App::timer).
pub struct Timer<K, M> {
    name: &'static str,
    types: PhantomData<fn() -> (K, M)>,
}

macro_rules! handle {
    ([$($parameters:tt)*] $handle:ty) => {
        impl<$($parameters)*> $handle {
            /// The one of this name.
            pub const fn new(name: &'static str) -> Self {
                Self { name, types: PhantomData }
            }

            /// Its name.
            pub const fn name(self) -> &'static str {
                self.name
            }
        }

        impl<$($parameters)*> Copy for $handle {}

        impl<$($parameters)*> Clone for $handle {
            fn clone(&self) -> Self {
                *self
            }
        }
    };
}

handle!([K, V, const SORTED: bool] Table<K, V, SORTED>);
handle!([M] Channel<M>);
handle!([K, M] Timer<K, M>);
