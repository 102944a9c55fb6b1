//! A hash table whose rows are found with one cache miss, which can be had in advance.
//!
//! A general-purpose table first reads a control byte to learn where a row is. Here the hash alone says so,
//! and rows that collide lie side by side. A large state spends most of its time on such misses.

use prefetch_index::prefetch_index;

use crate::row::Row;

const SLOTS_MIN: usize = 4;
const STRETCH_SLOTS: usize = 16;

/// Half a cache line. It is empty if its hash is 0.
#[derive(Default)]
#[repr(align(32))]
pub(crate) struct Slot {
    hash: u32,
    /// The store's era when the row was last written.
    pub era: u32,
    pub row: Row,
}

const _: () = assert!(size_of::<Slot>() == 32);

/// At most three quarters full, and a power of two in size. Hashes must not be 0.
#[derive(Default)]
pub(crate) struct Shard {
    slots: Box<[Slot]>,
    rows: usize,
}

impl Shard {
    /// Where the search for a row begins. It grows with the hash, so rows lie nearly in their hashes' order.
    #[inline]
    fn home(&self, hash: u32) -> usize {
        ((u64::from(hash) * self.slots.len() as u64) >> 32) as usize
    }

    #[inline]
    fn wrap(&self, place: usize) -> usize {
        place & self.slots.len().wrapping_sub(1)
    }

    /// The place of the row with this key.
    #[inline(always)]
    pub fn find(&self, hash: u32, key: &[u8]) -> Option<usize> {
        let mut place = self.home(hash);
        loop {
            let slot = self.slots.get(place).filter(|slot| slot.hash != 0)?;
            if slot.hash == hash && slot.row.has_key(key) {
                return Some(place);
            }
            place = self.wrap(place + 1);
        }
    }

    /// Starts to pull the row's likely places into the processor's cache.
    #[inline]
    pub fn prefetch(&self, hash: u32) {
        let place = self.home(hash);
        prefetch_index(&self.slots, place);
        prefetch_index(&self.slots, place + 2);
    }

    #[inline]
    pub fn at(&self, place: usize) -> &Slot {
        &self.slots[place]
    }

    #[inline]
    pub fn at_mut(&mut self, place: usize) -> &mut Slot {
        &mut self.slots[place]
    }

    pub fn iter(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().filter(|slot| slot.hash != 0)
    }

    /// A few rows: all whose hashes are from `first` to the one returned, whatever has moved meanwhile.
    pub fn stretch(&self, first: u32) -> (u32, impl Iterator<Item = &Slot>) {
        let last = first.saturating_add(u32::MAX / (self.slots.len() / STRETCH_SLOTS).max(1) as u32);
        let (start, end) = (self.home(first), self.home(last));
        let places = (start..start + self.slots.len()).map(|place| (place, self.at(self.wrap(place))));
        let slots =
            places.take_while(move |(place, slot)| *place <= end || slot.hash != 0).map(|(_, slot)| slot);
        (last, slots.filter(move |slot| (first.max(1)..=last).contains(&slot.hash)))
    }

    pub fn forget_eras(&mut self) {
        self.slots.iter_mut().for_each(|slot| slot.era = 0);
    }

    /// Adds a row whose key is not here yet.
    pub fn insert(&mut self, hash: u32, era: u32, row: Row) {
        self.rows += 1;
        if 4 * self.rows > 3 * self.slots.len() {
            let larger = (0..SLOTS_MIN.max(2 * self.slots.len())).map(|_| Slot::default()).collect();
            let slots = std::mem::replace(&mut self.slots, larger).into_iter();
            slots.filter(|slot| slot.hash != 0).for_each(|slot| self.seat(slot));
        }
        self.seat(Slot { hash, era, row });
    }

    fn seat(&mut self, slot: Slot) {
        let mut place = self.home(slot.hash);
        while self.slots[place].hash != 0 {
            place = self.wrap(place + 1);
        }
        self.slots[place] = slot;
    }

    /// Takes a row out, and moves up those behind it that would be lost past the gap.
    pub fn remove(&mut self, mut gap: usize) -> Slot {
        let (removed, mut place) = (std::mem::take(&mut self.slots[gap]), self.wrap(gap + 1));
        while let hash @ 1.. = self.slots[place].hash {
            if self.wrap(place.wrapping_sub(self.home(hash))) >= self.wrap(place.wrapping_sub(gap)) {
                self.slots.swap(gap, place);
                gap = place;
            }
            place = self.wrap(place + 1);
        }
        self.rows -= 1;
        removed
    }
}
