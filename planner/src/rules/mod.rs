//! The planner's rules. Each is a pure function, has a name, and is switched off by `collet.disabled_rules`.

pub(crate) mod join_order;
pub(crate) mod join_strategy;
pub(crate) mod key_filters;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum Rule {
    /// Orders inner joins by estimated cost, before the first stage.
    JoinOrder,
    /// Orders the remaining joins again when a stage has finished.
    JoinReorder,
    /// Broadcasts or partitions a join by the measured size of its build side, and not the estimated one.
    JoinStrategy,
    /// Drops rows whose key is not in a finished stage that they must join with.
    KeyFilter,
    /// Runs a repeated subplan once.
    SharedSubplan,
    /// Ends a stage as soon as it has given the rows that a `LIMIT` wants.
    EarlyLimit,
}

impl Rule {
    /// Whether `collet.adaptive = false` switches the rule off.
    pub(crate) fn needs_measurements(self) -> bool {
        !matches!(self, Self::JoinOrder | Self::SharedSubplan | Self::EarlyLimit)
    }
}
