package diagnosis

import (
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/observe"
)

// This file holds the findings about the proxy itself.

const (
	// quietFor ends a trouble that is told only when it happens.
	quietFor = time.Minute
	// maxConditions bounds the brokers of other clusters that are told apart.
	maxConditions = 64
	keptSpells    = 3

	noBroker, brokerUnreachable, waitingForMemory = "no_broker", "broker_unreachable", "waiting_for_memory"
	journalDown, noJournal, anotherCluster        = "journal_down", "no_journal", "another_cluster"
	tooFewPorts                                   = "too_few_ports"
)

// condition is the latest spell of one of the proxy's troubles.
type condition struct {
	Finding
	// passes is true if it ends once it has not been told for quietFor.
	passes bool
	// earlier holds the latest spells before this one, and spells counts them all.
	earlier []string
	spells  int
}

type ownTrouble struct {
	conditions map[string]condition
	// worstMemory is the state when the most connections waited, in the latest spell, and memorySeconds how long they did.
	worstMemory   observe.Memory
	memorySeconds int
	// journalNeededAt is when an idempotent producer's batch was first split.
	journalNeededAt time.Time
	// withoutJournal is nil if there is one.
	withoutJournal *MissingJournal
	passed         []passedTo
}

func (c *condition) at(now time.Time) Finding {
	f := c.Finding
	if end := f.LastSeen.Add(quietFor); c.passes && !end.After(now) {
		f.State, f.EndedAt = Ended, end
	}
	if c.spells > 0 {
		f.Evidence += fmt.Sprintf(" It happened %s before, most recently %s.", count(c.spells, "time", "times"), enumerated(c.earlier))
	}
	return f
}

func (t *ownTrouble) holds(key string, now time.Time) bool {
	c, known := t.conditions[key]
	return known && c.at(now).State == Active
}

func (t *ownTrouble) tell(key string, c condition, now time.Time) {
	if _, known := t.conditions[key]; !known && c.Kind == anotherCluster && len(t.conditions) >= maxConditions {
		return
	}
	c.About, c.State, c.FirstSeen, c.LastSeen = aboutProxy, Active, now, now
	switch old, known := t.conditions[key]; {
	case t.holds(key, now):
		c.FirstSeen, c.earlier, c.spells = old.FirstSeen, old.earlier, old.spells
	case known:
		c.earlier = append(slices.Clone(old.earlier[max(len(old.earlier)-keptSpells+1, 0):]), fmt.Sprintf("from %s to %s", clock(old.FirstSeen), clock(old.at(now).EndedAt)))
		c.spells = old.spells + 1
	}
	t.conditions[key] = c
}

func (t *ownTrouble) end(key string, now time.Time) {
	if c := t.conditions[key]; t.holds(key, now) {
		c.State, c.EndedAt = Ended, now
		t.conditions[key] = c
	}
}

// whileFailing keeps an error of the proxy's active for as long as it is given a failure.
func (e *Engine) whileFailing(kind string, failure error, now time.Time, describe func() Finding) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if failure == nil {
		e.own.end(kind, now)
		return
	}
	f := describe()
	f.Kind, f.Severity = kind, isError
	e.own.tell(kind, condition{Finding: f}, now)
}

// Cluster notes why no broker responds, or with nil that one does.
func (e *Engine) Cluster(failure error, now time.Time) {
	e.whileFailing(noBroker, failure, now, func() Finding {
		if c := e.own.conditions[brokerUnreachable]; now.Sub(c.FirstSeen) < quietFor { // it was the first sign of this
			delete(e.own.conditions, brokerUnreachable)
		}
		return Finding{
			Title:    "No broker responds",
			Evidence: fmt.Sprintf("Without one, clients retry until their own timeouts, and the records that they then drop are in no count here. The cause: %s", cause(failure)),
			Options: []Option{
				step(inBroker, "start the brokers, or restore the network to them").noting("batchfit then recovers by itself."),
				step(inProxy, "correct --brokers, or the TLS and SASL flags, and restart batchfit").noting("\"batchfit check\" tries them."),
			},
		}
	})
}

// Ports notes that some broker has no port, or with nil that all have.
func (e *Engine) Ports(shortage error, now time.Time) {
	e.whileFailing(tooFewPorts, shortage, now, func() Finding {
		return Finding{
			Title:    "Some brokers have no port",
			Evidence: fmt.Sprintf("Clients cannot reach them, nor the partitions that they lead: %s", cause(shortage)),
			Options:  []Option{step(inProxy, "raise --broker-ports to more than the number of brokers, and restart batchfit")},
		}
	})
}

func cause(err error) string { return asCause(err.Error()) }

// Fault notes a fault that keeps clients from a broker, and ignores the others.
func (e *Engine) Fault(fault observe.Fault, err error, now time.Time) {
	f, beforeServing := connectionFinding(fault)
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case beforeServing:
		f.Evidence = fmt.Sprintf("Such connections are closed, and their clients retry. The latest cause: %s", cause(err))
	case fault == observe.BrokerUnreachable && !e.own.holds(noBroker, now) && !e.own.holds(onlySeedReachable, now):
		f.Title, f.Evidence = "A broker cannot be reached", fmt.Sprintf("Clients were cut off, and retry. Partitions that it leads take no records. The latest cause: %s", cause(err))
		f.Options = append([]Option{step(inBroker, "start that broker")}, tunnelOptions()...)
	case fault == observe.TooManyConnections && e.settings != nil:
		f.Title, f.Evidence = "Connections are turned away", fmt.Sprintf("Their clients retry. The latest cause: %s", cause(err))
		f.Options = []Option{setting(inProxy, "batchfit's ", "--max-connections", strconv.Itoa(2*e.settings.MaxConnections)), step(inApplication, "close the clients that are no longer used")}
	default:
		return
	}
	e.own.tell(f.Kind, condition{Finding: f, passes: true}, now)
}

// AnotherCluster notes that a broker was turned away, since its cluster id is not the proxy's own. An empty id means that
// the address has a broker of the proxy's cluster again.
func (e *Engine) AnotherCluster(address, id, ownID string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if address = observe.Text(address); id == "" {
		e.own.end(address, time.Now())
		return
	}
	effect := "Clients are kept from it, so that their records do not go to another cluster."
	if e.settings != nil && e.settings.Transparent {
		effect = "Clients that dial it get there as they would without batchfit: their connections pass unread."
	}
	e.own.tell(address, condition{Finding: Finding{
		Kind: anotherCluster, Severity: isError, Title: "A broker belongs to another cluster", Address: address,
		Evidence: fmt.Sprintf("The broker at %s has the cluster id %s, and the first one that batchfit saw was %s. %s",
			observe.Printable(address), observe.Printable(id), observe.Printable(ownID), effect),
		Options: []Option{
			step(inProxy, "take that broker out of --brokers, or correct its DNS name"),
			step(inProxy, "to move to its cluster on purpose, stop the clients, then restart batchfit with only that cluster in --brokers"),
		},
	}}, time.Now())
}

// Journal notes why the journal takes no pieces, or with nil that it does.
func (e *Engine) Journal(trouble error, now time.Time) {
	e.whileFailing(journalDown, trouble, now, func() Finding {
		return Finding{
			Title:    "The journal cannot be written",
			Evidence: fmt.Sprintf("Oversized batches of idempotent producers get REQUEST_TIMED_OUT, and are sent again and again. The cause: %s", cause(trouble)),
			Options: []Option{
				step(inProxy, "remove that cause").noting("batchfit then recovers by itself."),
				setting(inProxy, "batchfit's ", "--state", "none").noting("That needs a restart, and gives up what the journal protects."),
			},
		}
	})
}

// MissingJournal says why a proxy runs without a journal, and what that risks.
type MissingJournal struct {
	// Cause is nil if none was asked for, as in a program that embeds the proxy. That is told only once one is needed.
	Cause error
	Risk  string
	Since time.Time
}

// NoJournal notes that the proxy runs without one.
func (e *Engine) NoJournal(missing MissingJournal) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.own.withoutJournal = &missing
}

func (t *ownTrouble) missingJournal(settings *config.Config, now time.Time) (f Finding, matters bool) {
	m := t.withoutJournal
	if m == nil || settings == nil {
		return f, false
	}
	f = Finding{
		Kind: noJournal, About: aboutProxy, Severity: isWarning, State: Active, Title: "batchfit runs without a journal", FirstSeen: t.journalNeededAt, LastSeen: now,
		Evidence: capitalized(m.Risk) + ".",
		Options:  []Option{step(inProxy, "set --state to a folder that outlives the process, or to kafka://TOPIC, and restart batchfit")},
	}
	if m.Cause == nil {
		return f, !f.FirstSeen.IsZero()
	}
	f.FirstSeen, f.Evidence = m.Since, fmt.Sprintf("%s The cause: %s", f.Evidence, cause(m.Cause))
	return f, !t.journalNeededAt.IsZero() || settings.Mode == config.Split || slices.ContainsFunc(settings.Rules, func(r config.Rule) bool { return r.Mode == config.Split })
}

// WaitingForMemory notes that connections wait for memory. It is called once a second while they do.
func (e *Engine) WaitingForMemory(latest *observe.Memory) {
	e.mu.Lock()
	defer e.mu.Unlock()
	t, m := &e.own, &e.own.worstMemory
	if !t.holds(waitingForMemory, latest.Time) {
		t.worstMemory, t.memorySeconds = observe.Memory{}, 0
	}
	if t.memorySeconds++; latest.Waiting() >= m.Waiting() || latest.Slow > m.Slow {
		*m = *latest
	}
	f := Finding{
		Kind: waitingForMemory, Severity: isWarning, Title: "Connections wait for memory", ClientID: observe.Text(m.Heaviest.ID), Address: m.Heaviest.Host,
		Evidence: fmt.Sprintf("For about %s, connections waited for memory, %d of them at once. Lighter connections go first. The client %s held the most, %s on one connection.",
			count(t.memorySeconds, "second", "seconds"), m.Waiting(), observe.Printable(observe.Text(m.Heaviest.ID)), size(m.HeaviestBytes)),
		Options: []Option{
			{Changes: []Change{{Where: inProxy, Setting: "--memory", Value: mebibytes(2 * m.Budget), Text: fmt.Sprintf(
				"raise --memory from %s to %s, and the container's limit with it", humanize.IBytes(uint64(m.Budget)), mebibytes(2*m.Budget))}}},
			step(inClient, "make the producers' batches smaller"),
		},
	}
	if m.Fetched.Connections > 0 {
		f.Evidence += fmt.Sprintf(" %s waited to hold a consumer's response, which offload needs whole.", count(m.Fetched.Connections, "connection", "connections"))
		f.Options = f.Options[:1]
	}
	if m.Slow > 0 {
		f.Evidence += fmt.Sprintf(" A quota or a slow broker held up %s.", count(m.Slow, "connection", "connections"))
		f.Options = []Option{step(inBroker, "raise the producers' quota or speed up the broker, since more memory would not get their records stored sooner")}
	}
	t.tell(waitingForMemory, condition{Finding: f, passes: true}, latest.Time)
}

func (e *Engine) ownFindings(now time.Time) (found []Finding) {
	for key, c := range e.own.conditions {
		found = append(found, c.at(now).complete(key))
	}
	if f, matters := e.own.missingJournal(e.settings, now); matters {
		found = append(found, f.complete(""))
	}
	return found
}
