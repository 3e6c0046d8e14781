/**
 * What src/torchblame/report/html/ puts in the page. Times are milliseconds; they and counts are
 * for the average recorded step. What was not measured is null.
 */

export type Measure = number | null;
/** An index into `Report.lines`, or null where no line is known. */
export type LineId = number | null;

export type Payload = Report | Diff;

export interface Warning {
  id: string;
  message: string;
}

export interface Report {
  kind: "report";
  title: string;
  facts: string[];
  verdict: string;
  /** What to know before reading the figures. */
  remarks: string[];
  /** What the figures are for: a step, or all of a trace that marks none. */
  per: "step" | "trace";
  imported: boolean;
  /** Whether a line is only the first line of the function that spent the time. */
  function_lines: boolean;
  device_bound: boolean;
  device: Device | null;
  critical: Critical | null;
  roofline: Roofline | null;
  collectives: Collective[];
  steps: { seen: number; recorded: number; median_ms: Measure; mean_ms: Measure };
  phases: { name: string; ms: Measure; device_ms: Measure }[];
  budget: Budget | null;
  /** Empty unless the job has stopped making steps. */
  stalls: Stalled[];
  history: History;
  files: SourceFile[];
  /** Costliest first. */
  lines: Line[];
  /** What belongs to no line. */
  unblamed: { name: string; ms: Measure; device_ms: Measure }[];
  modules: Module[];
  ops: Operator[];
  kernels: Kernel[];
  regions: Named[];
  flame: Flame;
  timeline: Timeline | null;
  memory: DeviceMemory[];
  ranks: Rank[];
  /** Those of the job that the recording lacks. */
  missing_ranks: number[];
  straggler: Straggler | null;
  findings: Finding[];
  /** What all their fixes save, which is not their sum. */
  saving_together_ms: Measure;
  warnings: Warning[];
}

/** The whole run. Its times are totals, not per step. */
export interface Budget {
  title: string;
  ms: number;
  parts: { name: string; ms: number }[];
  /** The time after warm-up, all of the run, and each part. */
  spans: Span[];
  long_steps: LongStep[];
}

export interface Span {
  name: string;
  ms: number;
  lines: SampledLine[];
}

export interface SampledLine {
  line: LineId;
  /** The function, or what time with no line is. */
  name: string;
  ms: number;
  rough: boolean;
}

export interface LongStep {
  rank: number | null;
  stage: string;
  step: number;
  ms: number;
  usual_ms: Measure;
  line: LineId;
  line_ms: Measure;
}

export interface Device {
  names: string[];
  verdict: string;
  busy_share: number;
  busy_ms: number;
  /** They add up to the step. */
  parts: { name: string; ms: number }[];
  gaps: Site[];
  syncs: Site[];
  collectives: Site[];
  copies: Site[];
}

/** Where the host was. With no `phase`, the launch is not in the recording. */
export interface Site {
  line: LineId;
  op: string | null;
  phase: string | null;
  ms: number;
  calls: number;
  name?: string;
  idle_ms?: Measure;
  exposed_ms?: Measure;
  bytes?: Measure;
}

export interface Critical {
  ms: number;
  /** How many were replayed. */
  steps: number;
  lanes: { name: string; ms: number }[];
  ranks: { name: string; ms: number }[];
  /** The answer to `--what-if`. */
  what_if: {
    title: string;
    outcome: string;
    lines: { line: LineId; name: string; lane: string; ms: number }[];
  } | null;
}

export interface Roofline {
  /** What the hardware can do, where that is known. `main` is the dtype of most of the work. */
  peak: {
    name: string;
    roofs: { dtype: string; flops_per_s: number; main: boolean }[];
    bytes_per_s: Measure;
  } | null;
  mfu: Measure;
  flops_per_s: Measure;
  on_device: boolean;
  lines: Rate[];
  modules: Rate[];
  operators: Rate[];
}

export interface Rate {
  name: string;
  line: LineId;
  ms: Measure;
  flops_per_s: Measure;
  bytes_per_s: Measure;
  /** FLOPs for each byte. */
  intensity: Measure;
  limited_by: "compute" | "memory" | null;
  share_of_peak: Measure;
}

export interface Collective extends Named {
  group: string | null;
  ranks: Measure;
  bytes: Measure;
  bus_bytes_per_s: Measure;
  includes_waiting: boolean;
}

export interface Stalled {
  name: string;
  awaited: boolean;
  step: number | null;
  at: string | null;
  line: LineId;
  source: string | null;
  doing: string;
  /** Outermost first. */
  stack: string[];
}

/** Every step of the run, or in a long run the extremes of each stretch of steps. */
export interface History {
  step: number[];
  ms: number[];
  state: ("warm-up" | "recorded" | "timed")[];
  /** The steps that stand out, each with the line behind it. Longest first. */
  spikes: { step: number; line: LineId; line_ms: number }[];
  memory: { device: string; step: number[]; live_bytes: Measure[]; peak_bytes: Measure[] }[];
}

export interface SourceFile {
  path: string;
  name: string;
  /** Stretches of the text, each with its first line's number. Usually one: the whole file. */
  text: [number, string][];
}

export interface Line {
  file: number;
  line: number;
  function: string;
  source: string;
  /** Where it runs, unless that is the training loop's thread: "worker", or a thread's name. */
  beside: string | null;
  /** Its time there. The host's other times are the loop's alone. */
  beside_ms: Measure;
  critical_ms: Measure;
  op_ms: Measure;
  backward_ms: Measure;
  python_ms: Measure;
  total_ms: Measure;
  inclusive_ms: Measure;
  /** The part of `total_ms` that is an estimated share of fused kernels. */
  estimated_ms: Measure;
  device_ms: Measure;
  alloc_bytes: Measure;
  peak_bytes: Measure;
  growth_bytes: Measure;
  /** Not per step: its time from the run's start to its exit. */
  run_ms: Measure;
  modules: { name: string; ms: Measure }[];
  threads: { name: string; ms: Measure }[];
  ops: (Named & { backward: boolean })[];
  /** `shapes` is JSON: a list of sizes for each input. */
  shapes: (Named & { shapes: string })[];
  kernels: Named[];
  callers: Related[];
  callees: Related[];
}

export interface Related {
  other: number;
  ms: Measure;
}

export interface Named {
  name: string;
  calls: number;
  ms: Measure;
}

export interface Kernel extends Named {
  /** Its name without namespaces and arguments. */
  label: string;
}

export interface Operator extends Named {
  self_ms: Measure;
  device_ms: Measure;
  flops: Measure;
  line: LineId;
}

/** Parents come before their children. */
export interface Module {
  parent: number | null;
  name: string;
  path: string;
  class: string;
  calls: Measure;
  forward_ms: Measure;
  backward_ms: Measure;
  device_ms: Measure;
  critical_ms: Measure;
  peak_bytes: Measure;
  line: LineId;
}

/** A tree as columns. Node 0 is the root, parents come first, and costs include children. */
export interface Flame {
  parent: number[];
  name: string[];
  kind: string[];
  line: LineId[];
  ms: number[];
  backward_ms: number[];
  device_ms: number[] | null;
  device_backward_ms: number[] | null;
}

export interface Timeline {
  step: number | null;
  ms: number;
  ranks_left_out: number[];
  workers_left_out: number;
  /** The true extent of each event that crosses the step's edge. */
  cut: { event: number; start_ms: number; ms: number }[];
  /** Causes that are not among the events: from an earlier step, or left out. */
  far_causes: { event: number; name: string; step: number | null }[];
  /** The events that the critical path runs through. */
  critical: number[];
  /** Events left out to keep the page small, and the duration that they are all below. */
  left_out: number;
  left_out_below_ms: number;
  tracks: { group: string; name: string; stream: boolean; path: boolean }[];
  names: string[];
  kinds: string[];
  /** Columns. `cause` is the event behind this one: a forward operator, or a launch. */
  events: {
    track: number[];
    depth: number[];
    start_ms: number[];
    ms: number[];
    name: number[];
    kind: number[];
    line: LineId[];
    cause: (number | null)[];
  };
}

export interface DeviceMemory {
  device: string;
  rank: number | null;
  /** The highest point of the whole run. */
  peak_bytes: Measure;
  /** What was live then; where that is unknown, at the recorded steps' highest point. */
  peak: Snapshot | null;
  /** False where only the recorded steps' peak is known. */
  whole_run: boolean;
  /** False where lines and modules have what was live at the recorded steps' peak instead. */
  peak_seen: boolean;
  peak_estimated: boolean;
  /** Whether older memory may be missing from it. */
  peak_floor: boolean;
  peak_line: LineId;
  peak_step: number | null;
  /** Only where it is lower. */
  recorded_peak_bytes: Measure;
  reserved_bytes: Measure;
  /** The whole process, with the CPU's entry. */
  host: {
    summary: string;
    killed: boolean;
    limit_bytes: number;
    ms: number[];
    own_bytes: number[];
    total_bytes: number[];
  } | null;
  leaks: Leak[];
  /** The findings that are about memory. */
  finding_ids: string[];
  curve: {
    step: number | null;
    ms: number[];
    bytes: number[];
    phases: { name: string; start_ms: number; end_ms: number }[];
  } | null;
  failure: OutOfMemory | null;
}

export interface Leak {
  line: LineId;
  kind: string;
  growth_bytes: number;
  /** The variable that keeps it, and the line that puts it there. */
  kept_in: string | null;
  kept_line: LineId;
}

export interface Snapshot {
  bytes: number;
  parts: { name: string; bytes: Measure }[];
  lines: { line: LineId; bytes: number; parts: string }[];
}

export interface OutOfMemory {
  rank: number | null;
  step: number | null;
  line: LineId;
  requested_bytes: Measure;
  live: Snapshot | null;
  /** What would fit. */
  advice: string | null;
}

export interface Rank {
  rank: number;
  median_ms: Measure;
  phases: Record<string, Measure>;
  wait_ms: Measure;
  device_busy_ms: Measure;
  comm_ms: Measure;
  comm_overlap_ms: Measure;
}

export interface Straggler {
  rank: number;
  loss_ms: number;
  line: LineId;
  line_ms: Measure;
}

export interface Finding {
  id: string;
  evidence: string;
  fix: string;
  line: LineId;
  saving_ms: Measure;
  saving_bytes: Measure;
  /** `saving_ms` in every step, as a share of all time after warm-up. */
  run_share: Measure;
}

export interface Diff {
  kind: "diff";
  title: string;
  facts: string[];
  verdict: string;
  /** Whose time the lines and modules compare. */
  measure: "host" | "device";
  step: Pace;
  /** All time after warm-up, per step. */
  total: Pace;
  phases: Change[];
  lines: ChangedLine[];
  modules: Change[];
  kernels: Change[];
  /** In bytes. */
  memory: Change[];
  warnings: Warning[];
}

export interface Pace {
  before_ms: Measure;
  after_ms: Measure;
  change: Measure;
  significant: boolean | null;
  noise: Measure;
}

export interface Change {
  name: string;
  before: Measure;
  after: Measure;
  delta: Measure;
  significant: boolean | null;
  status: "added" | "removed" | "edited" | null;
}

export interface ChangedLine extends Change {
  source: string | null;
  /** An edited line's text before. */
  was: string | null;
  worker: boolean;
  /** Whether its figures are from all time after warm-up, not from the recorded steps. */
  whole_run: boolean;
}
