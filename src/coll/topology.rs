//! Which members of a communicator share a host. Each works this out alone, and all get the same.

use std::cell::OnceCell;
use std::collections::HashMap;

use super::board::{Board, MOST_READERS};
use super::bounce_cells::Pair;

/// A member is a process of a communicator, as every other one knows it from its address.
#[derive(Clone, Copy)]
pub struct Member {
    pub id: u64,
    /// The same for members that can read each other's boards.
    pub host: u64,
}

/// Members are the ranks of a communicator, grouped by host. Its duplicates can share them.
pub struct Members {
    id: u64,
    by_host: Topology,
    /// Where ranks take turns among hosts, this has a group for each run of adjacent ranks.
    in_order: Option<Topology>,
}

impl Members {
    /// `board_of` is asked only for ranks on our host. It gives `None` for one that has gone.
    pub fn new(members: &[Member], rank: usize, board_of: &dyn Fn(usize) -> Option<Board>) -> Self {
        let by_host = Topology::new(members, rank, false, board_of);
        let is_in_order = by_host.ranks.is_sorted();
        Self {
            id: Self::id_of(members.iter().map(|member| member.id)),
            by_host,
            in_order: (!is_in_order).then(|| Topology::new(members, rank, true, board_of)),
        }
    }

    /// Tells lists of members apart.
    pub fn id_of(ids: impl Iterator<Item = u64>) -> u64 {
        ids.fold(1, |hash, id| mix(hash ^ id))
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    /// `None` unless that rank is on our host.
    pub fn board_of(&self, rank: usize) -> Option<&Board> {
        self.by_host.board(self.by_host.local_index(rank)?)
    }

    #[inline(always)]
    pub(super) fn topology(&self, needs_order: bool) -> &Topology {
        match &self.in_order {
            Some(in_order) if needs_order => in_order,
            _ => &self.by_host,
        }
    }
}

pub fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 31).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (value ^ value >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9) ^ value >> 32
}

/// A topology numbers the hosts by their lowest ranks, and the members of each host by rank.
pub struct Topology {
    pub rank: usize,
    pub size: usize,
    /// Our host, our index on it, and its number of members.
    pub host: usize,
    pub index: usize,
    pub width: usize,
    pub hosts: usize,
    /// The most members that any host has.
    pub widest: usize,
    /// The members of a host must cut data alike, so they go by the first one's board.
    pub has_long_fragments: bool,
    /// Host by host, with the place at which each host starts, and the end.
    ranks: Vec<u32>,
    starts: Vec<u32>,
    /// By rank: its host and index.
    places: Vec<(u32, u32)>,
    /// By index.
    boards: Vec<Option<Board>>,
    pair: OnceCell<Option<Pair>>,
}

impl Topology {
    fn new(
        members: &[Member],
        rank: usize,
        joins_only_adjacent: bool,
        board_of: &dyn Fn(usize) -> Option<Board>,
    ) -> Self {
        let (mut widths, mut numbers) = (Vec::<u32>::new(), HashMap::new());
        let mut places: Vec<(u32, u32)> = Vec::with_capacity(members.len());
        for (at, member) in members.iter().enumerate() {
            let known = match at > 0 && members[at - 1].host == member.host {
                true => Some(places[at - 1].0),
                false if joins_only_adjacent => None,
                false => numbers.get(&member.host).copied(),
            };
            let known = known.filter(|&host| widths[host as usize] < MOST_READERS as u32);
            let host = known.unwrap_or_else(|| {
                numbers.insert(member.host, widths.len() as u32);
                widths.push(0);
                widths.len() as u32 - 1
            });
            places.push((host, widths[host as usize]));
            widths[host as usize] += 1;
        }
        let mut starts = vec![0];
        for (host, width) in widths.iter().enumerate() {
            starts.push(starts[host] + width);
        }
        let mut ranks = vec![0; members.len()];
        for (rank, &(host, index)) in places.iter().enumerate() {
            ranks[(starts[host as usize] + index) as usize] = rank as u32;
        }
        let (host, index) = (places[rank].0 as usize, places[rank].1 as usize);
        let ours = &ranks[starts[host] as usize..starts[host + 1] as usize];
        let boards = Vec::from_iter(ours.iter().map(|&rank| board_of(rank as usize)));
        Self {
            rank,
            size: members.len(),
            host,
            index,
            width: ours.len(),
            hosts: widths.len(),
            widest: widths.iter().copied().max().unwrap_or(1) as usize,
            has_long_fragments: boards[0].as_ref().is_some_and(Board::wants_long_fragments),
            boards,
            ranks,
            starts,
            places,
            pair: OnceCell::new(),
        }
    }

    /// If our host has just one other member, its board is given to `make`, once.
    #[inline(always)]
    pub fn pair(&self, make: impl FnOnce(&Board) -> Option<Pair>) -> Option<&Pair> {
        let partner = || (self.width == 2).then(|| self.board(1 - self.index))?;
        self.pair.get_or_init(|| make(partner()?)).as_ref()
    }

    #[inline(always)]
    pub fn board(&self, index: usize) -> Option<&Board> {
        self.boards[index].as_ref()
    }

    #[inline(always)]
    pub fn ranks_on(&self, host: usize) -> &[u32] {
        &self.ranks[self.starts[host] as usize..self.starts[host + 1] as usize]
    }

    #[inline(always)]
    pub fn local_rank(&self, index: usize) -> usize {
        match self.hosts {
            1 => index,
            _ => self.ranks_on(self.host)[index] as usize,
        }
    }

    /// The host's member of that index, counting round again if it has fewer.
    pub fn rank_at(&self, host: usize, index: usize) -> usize {
        let ranks = self.ranks_on(host);
        ranks[index % ranks.len()] as usize
    }

    /// The rank's host and index.
    #[inline(always)]
    pub fn place(&self, rank: usize) -> (usize, usize) {
        let (host, index) = self.places[rank];
        (host as usize, index as usize)
    }

    #[inline(always)]
    pub fn local_index(&self, rank: usize) -> Option<usize> {
        let (host, index) = self.place(rank);
        (host == self.host).then_some(index)
    }

    /// The number of members on so many hosts, counted round from `first`.
    pub fn members_of(&self, first: usize, hosts: usize) -> usize {
        let start = |host: usize| self.starts[host] as usize;
        match (first + hosts).checked_sub(self.hosts) {
            Some(wrapped) => self.size - start(first) + start(wrapped),
            None => start(first + hosts) - start(first),
        }
    }

    /// All ranks, host by host, counted round from `first`.
    pub fn ranks_from(&self, first: usize) -> impl Iterator<Item = usize> {
        let (before, after) = self.ranks.split_at(self.starts[first] as usize);
        after.iter().chain(before).map(|&rank| rank as usize)
    }

    /// The other indexes on our host, from the next round, so that not all start with the same.
    #[inline(always)]
    pub fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let (index, width) = (self.index, self.width);
        (1..width).map(move |distance| wrap(index + distance, width))
    }
}

/// `index % size` with no division, for an index below twice the size.
#[inline(always)]
pub fn wrap(index: usize, size: usize) -> usize {
    if index < size { index } else { index - size }
}
