/* Instructions that exchange values between lanes. The scheduler has already gathered their members. */
#include "lanes.h"
#include "clocks.h"

/* Operands: the result, whether the source was in range, the value, the lane or distance, the limits. */
HANDLER(shuffle) {
    const u32 *values = OPERAND(2), *selectors = OPERAND(3), *limits = OPERAND(4),
              *members = OPERAND(MEMBERS);
    u32 result[LANES], mode = instruction->mode;
    Mask in_range = 0;
    EACH_LANE(lane) {
        int selector = selectors[lane] & 31, segment = limits[lane] >> 8 & 31;
        int start = lane & segment, limit = start | (limits[lane] & 31 & ~segment);
        int source = mode == SHUFFLE_UP     ? lane - selector
                     : mode == SHUFFLE_DOWN ? lane + selector
                     : mode == SHUFFLE_BFLY ? lane ^ selector
                                            : start | (selector & ~segment);
        bool valid = mode == SHUFFLE_UP ? source >= limit : source <= limit;
        if (!valid) source = lane;
        in_range |= (Mask)valid << lane;
        /* What an absent lane gives is undefined, and harmless unless used: a NaN shows if it is. */
        result[lane] = (members[lane] & mask) >> source & 1 ? values[source] : CANONICAL_NAN;
    }
    commit(OPERAND(0), result, mask);
    commit_predicate(OPERAND(1), in_range, mask);
}

static bool is_carried(u32 rule, u32 votes, u32 voters) {
    return rule == VOTE_ANY ? votes > 0 : votes == voters || (rule == VOTE_UNI && votes == 0);
}

HANDLER(vote) {
    Mask votes = *OPERAND(1), carried = 0;
    u32 ballots[LANES];
    EACH_LANE(lane) {
        Mask voters = OPERAND(MEMBERS)[lane] & mask;
        ballots[lane] = votes & voters;
        if (is_carried(instruction->mode, __builtin_popcount(ballots[lane]), __builtin_popcount(voters)))
            carried |= LANE_BIT[lane];
    }
    if (instruction->mode == VOTE_BALLOT)
        commit(OPERAND(0), ballots, mask);
    else
        commit_predicate(OPERAND(0), carried, mask);
}

/* The second half of bar.red, run once the barrier has opened. */
HANDLER(barrier_result) {
    if (instruction->mode == VOTE_POPC) {
        EACH_ACTIVE(lane, mask) OPERAND(0)[lane] = warp->barrier_votes;
    } else {
        bool carried = is_carried(instruction->mode, warp->barrier_votes, warp->barrier_voters);
        commit_predicate(OPERAND(0), carried ? ALL_LANES : 0, mask);
    }
}

HANDLER(warp_barrier) {
    while (mask) {
        Mask group = OPERAND(MEMBERS)[__builtin_ctz(mask)] & mask;
        synchronize_lanes(warp, group);
        mask &= ~group;
    }
}

HANDLER(active_mask) {
    EACH_ACTIVE(lane, mask) OPERAND(0)[lane] = mask;
}

/* Operands: the elected lane, and whether it is this one. */
HANDLER(elect) {
    Mask elected = 0;
    EACH_ACTIVE(lane, mask) {
        OPERAND(0)[lane] = __builtin_ctz(OPERAND(MEMBERS)[lane] & mask);
        elected |= LANE_BIT[OPERAND(0)[lane]];
    }
    commit_predicate(OPERAND(1), elected, mask);
}
