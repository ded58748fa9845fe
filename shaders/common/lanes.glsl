// These macros move a run of LANES neighbouring elements between a tensor and an array, for generated code. PACKED is
// one vector access, ONE broadcasts a single element, and EACH moves the elements one by one.
#define FETCH_PACKED(t, into, at, step) { VALUE4(t) four = t##_load4((at) / 4); UNROLLED(lane, 4) into[lane] = four[lane]; }
#define FETCH_ONE(t, into, at, step) { VALUE(t) one = t##_load(at); UNROLLED(lane, LANES) into[lane] = one; }
#define FETCH_EACH(t, into, at, step) UNROLLED(lane, LANES) into[lane] = t##_load((at) + lane * (step));
// This fills four runs at once, of a tensor whose elements adjoin from each of them to the next.
#define FETCH_DOWN(t, into, at, step) UNROLLED(lane, LANES) { VALUE4(t) four = t##_load4(((at) + lane * (step)) / 4); UNROLLED(line, 4) into[line][lane] = four[line]; }
#define PUT_PACKED(t, from, at, step) t##_store4((at) / 4, VALUE4(t)(from[0], from[1], from[2], from[3]));
#define PUT_EACH(t, from, at, step) UNROLLED(lane, LANES) t##_store((at) + lane * (step), from[lane]);
