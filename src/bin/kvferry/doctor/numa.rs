//! Whether this process runs near a GPU, and may put its memory there.

use kvferry::probe;

use super::{Finding, read_setting};

/// Whether this process runs on the NUMA `node` of GPU `ordinal`.
pub fn check_gpu(ordinal: u32, node: Option<u64>) -> Finding {
    let nodes = read_setting("/sys/devices/system/node/online").and_then(|list| parse_list(&list));
    // A kernel without NUMA lists no nodes.
    if nodes.is_none_or(|nodes| nodes.len() <= 1) {
        return Finding::ok("numa", format!("there is one NUMA node, so all memory is near GPU {ordinal}"));
    }
    node.and_then(|node| check_cpus(ordinal, node)).unwrap_or_else(|| {
        Finding::note(
            "numa",
            format!("there are several NUMA nodes, but the system does not say which CPUs are near GPU {ordinal}"),
            "run `kvferry bench --case offload` under `numactl --cpunodebind=N --membind=N` for each node, and use \
             the fastest",
        )
    })
}

fn check_cpus(ordinal: u32, node: u64) -> Option<Finding> {
    let near = parse_list(&read_setting(format!("/sys/devices/system/node/node{node}/cpulist"))?)?;
    let allowed = own_list("Cpus_allowed_list")?;
    let (cpus, near_cpus) = (allowed.len(), allowed.iter().filter(|cpu| near.contains(cpu)).count());
    let message = format!("GPU {ordinal} is on NUMA node {node}, with {near_cpus} of this process's {cpus} CPUs");
    let remedy = format!(
        "run under `numactl --cpunodebind={node} --membind={node}`, or allocate pools with numa_node {node}, so that \
         transfers do not cross between sockets"
    );
    let finding = if near_cpus == cpus {
        Finding::ok("numa", message)
    } else if near_cpus > 0 {
        Finding::note("numa", message, remedy)
    } else {
        Finding::warning("numa", message, remedy)
    };
    Some(finding.with("node", node).with("cpus", cpus).with("cpus_on_node", near_cpus))
}

pub fn check_mbind() -> Finding {
    // A cpuset may leave node 0 out, and that is no refusal of the call.
    let node = own_list("Mems_allowed_list").and_then(|nodes| nodes.first().copied()).unwrap_or(0);
    match probe::mbind(node) {
        Ok(()) => Finding::ok("mbind", "memory can be bound to a NUMA node"),
        Err(cause) => Finding::note(
            "mbind",
            format!("mbind is refused, so a pool's numa_node has no effect: {cause}"),
            "on a machine with several NUMA nodes, give the container CAP_SYS_NICE, or allow mbind in its seccomp \
             profile",
        ),
    }
}

/// A list in this process's status.
fn own_list(name: &str) -> Option<Vec<u32>> {
    let status = read_setting("/proc/self/status")?;
    parse_list(status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?)
}

/// The numbers in a list of the kernel's, such as `0-3,8`.
fn parse_list(list: &str) -> Option<Vec<u32>> {
    let mut numbers = Vec::new();
    for range in list.trim().split_terminator(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        numbers.extend(first.parse::<u32>().ok()?..=last.parse().ok()?);
    }
    Some(numbers)
}
