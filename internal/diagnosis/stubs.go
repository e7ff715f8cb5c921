package diagnosis

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/observe"
)

// This file follows the consumers that do not get the record of a stub.

// The values of StallKind for stubs.
const (
	objectMissing     StallKind = "offloaded_record_missing"
	objectUnreachable StallKind = "offloaded_record_unreachable"
	objectTooLarge    StallKind = "offloaded_record_too_large"
	stubsPassed       StallKind = "stubs_passed"
	// shareGroupDrops is any of the first three for a share group, which does not stay at the stub.
	shareGroupDrops StallKind = "share_group_drops_record"
)

// defaultDeliveryLimit is the default of the broker's group.share.delivery.count.limit.
const defaultDeliveryLimit = 5

var stubStalls = map[observe.StubResult]StallKind{
	observe.StubMissing: objectMissing, observe.StubUnreachable: objectUnreachable, observe.StubTooLarge: objectTooLarge, observe.StubPassed: stubsPassed,
}

// stubFailure is what a Stall at a stub has beyond its place and size.
type stubFailure struct {
	result        observe.StubResult
	object, cause string
	store         string // set if the stub names another one
	deliveries    int
	groupWaits    bool
	flaw          observe.StubFlaw
}

// Stub notes what a consumer got for a stub, and keeps nothing that s points to.
func (e *Engine) Stub(s *observe.Stub) {
	attempt := Stall{Kind: stubStalls[s.Result], Client: s.Client, Topic: s.Topic, Partition: s.Partition, Offset: s.Offset, Bytes: s.Bytes}
	if s.ShareGroup != "" && s.Result != observe.StubPassed {
		attempt.Kind, attempt.Group = shareGroupDrops, observe.Text(s.ShareGroup)
	}
	e.Consumers.endAtStub(s, attempt.Kind)
	if s.Result == observe.StubResolved {
		return
	}
	attempt.Client.ID, attempt.Topic, attempt.Group = strings.Clone(s.Client.ID), strings.Clone(s.Topic), strings.Clone(attempt.Group)
	attempt.stub = &stubFailure{s.Result, strings.Clone(s.Object), strings.Clone(observe.Text(s.Cause)), strings.Clone(observe.Text(s.Store)), s.Deliveries, s.GroupWaits, s.Flaw}
	e.Consumers.Stalled(&attempt, s.Time)
}

// endAtStub ends the runs at a stub that has had another result since. Any consumer shows that an object can be read again,
// as the one that was stuck may have exited on its error.
func (c *Consumers) endAtStub(s *observe.Stub, kind StallKind) {
	if c.open.Load() == 0 {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	delivered := s.Result == observe.StubResolved || s.Result == observe.StubPassed
	for subject := range c.stalls {
		c.review(subject, func(run *stall) {
			switch {
			case run.stub == nil || run.Topic != s.Topic || run.Partition != s.Partition || run.Offset != s.Offset:
			case run.Kind == shareGroupDrops:
				if delivered && run.Group == observe.Text(s.ShareGroup) {
					run.endedAt = s.Time
				}
			case run.Kind == stubsPassed: // only a consumer that reads it again makes up for that
			case s.Result == observe.StubResolved, subject == consumerSubject(s.Client) && run.Kind != kind:
				run.endedAt = s.Time
			}
		})
	}
}

// passesStub ends the run of a consumer that asks for an offset behind its stub. It can ask for a lower one and still be
// stuck: compaction and transaction markers leave gaps.
func (s *stall) passesStub(offset int64, now time.Time) {
	if s.Kind != stubsPassed && offset > s.Offset {
		s.endedAt = now
	}
}

// describeStub takes how many partitions are stuck alike.
func (s *stall) describeStub(f *Finding, who identity, settings *config.Config, partitions int) {
	f.Stub = &Stub{Partition: s.Partition, Offset: s.Offset, Object: s.stub.object, ValueBytes: s.Bytes, Store: s.stub.store}
	restore := s.stub.remedy(settings)
	var problem string
	switch s.stub.result {
	case observe.StubUnreachable:
		f.Title, problem, f.Options = "A consumer waits for an offloaded record", "cannot be read now", []Option{step(inProxy, "remove that cause").noting(recovers)}
	case observe.StubTooLarge:
		f.Title, problem = "A consumer is stuck at a record over --offload-max", fmt.Sprintf("has %d bytes, which is over --offload-max", s.Bytes)
		if f.LargestRecord = s.Bytes; settings != nil {
			f.Limit = settings.LargestOffloaded()
		}
		if s.Bytes <= config.HighestOffloadMax {
			f.Options = []Option{higherOffloadMax(s.Bytes).noting(needsMemory)}
		}
	case observe.StubPassed:
		f.Title, problem = "A consumer gets stubs in place of records", "is missing or damaged"
	default:
		f.Title, problem = "A consumer is stuck at a stub whose object is missing", "is missing or damaged"
		f.Options = offered(restore, setting(inProxy, "batchfit's ", "--offload-missing", config.MissingPasses).
			noting("Consumers then get the stub, whose value is the object's URI, in place of each such record. "+needsRestart))
	}
	if s.stub.flaw != 0 {
		if problem = "is not read"; s.stub.result == observe.StubMissing {
			f.Title = "A consumer is stuck at a stub that cannot be resolved"
		}
	}
	object := fmt.Sprintf("Its object %s.", problem)
	if s.stub.object != "" {
		object = fmt.Sprintf("Its object, %s, %s.", observe.Printable(s.stub.object), problem)
	}
	switch {
	case s.stub.store != "":
		object += fmt.Sprintf(" The stub names the store %s, which is not this proxy's --offload.", observe.Printable(s.stub.store))
	case s.stub.cause != "" && s.stub.result != observe.StubTooLarge:
		object += " The cause: " + asCause(strings.Replace(s.stub.cause, "the object "+problem+": ", "", 1))
	}

	switch s.Kind {
	case stubsPassed:
		f.Evidence = fmt.Sprintf("%s got %s in place of the records, as --offload-missing is pass. The first was at offset %d, and the latest is at %s. %s",
			who, count(s.attempts, "stub", "stubs"), s.firstOffset, s.place(), object)
		f.Options = []Option{step(inApplication, "have the producer send those records again")}
		back := fmt.Sprintf("move the consumer back to offset %d in partition %d", s.firstOffset, s.Partition)
		if partitions > 1 {
			back += ", and to the first stub that it got in each other partition"
		}
		switch reread := restore.with(step(inApplication, back)); {
		case s.stub.flaw == observe.OtherStore:
			f.Options = append([]Option{reread}, f.Options...)
		case len(restore.Changes) > 0 && partitions <= 1:
			f.Options = append(f.Options, reread)
		}
	case shareGroupDrops:
		s.describeShareGroup(f, object)
	default:
		gets := "It gets no records from there on, and no error."
		if s.Kind == objectMissing {
			gets = "It gets INVALID_RECORD."
		}
		f.Evidence = fmt.Sprintf("%s is stuck at the stub at %s. %s %s", who, s.place(), object, gets)
		if s.Kind != objectUnreachable && (partitions <= 1 || len(f.Options) == 0) {
			next := strconv.FormatInt(s.Offset+1, 10)
			f.Options = append(f.Options, Option{Note: "It then misses that record.", Changes: []Change{{
				Where: inApplication, Value: next, Text: fmt.Sprintf("move the consumer to offset %s in partition %d", next, s.Partition),
			}}})
		}
	}
}

// remedy returns what gets a missing stub resolved, if anything does.
func (f *stubFailure) remedy(settings *config.Config) Option {
	switch inTopic := settings != nil && settings.OffloadTopic() != ""; {
	case f.flaw == observe.LaterFormat:
		return step(inProxy, "upgrade batchfit to the release that wrote the stub")
	case f.flaw == observe.OtherStore:
		return useStore(f.store)
	case f.flaw == observe.OtherTopic, f.object == "", inTopic: // a copy of chunks would have other offsets
		return Option{}
	}
	return step(inProxy, "restore the object in the offload store, from a backup or an earlier version")
}

func (s *stall) describeShareGroup(f *Finding, object string) {
	if s.stub.groupWaits && s.stub.deliveries < defaultDeliveryLimit {
		f.Title = "A share group waits for an offloaded record"
		f.Evidence = fmt.Sprintf("The share group %s waits at the stub at %s, whose delivery count is %d. %s It acquires nothing through this proxy meanwhile, "+
			"as the broker would drop the record at group.share.delivery.count.limit.", observe.Printable(s.Group), s.place(), s.stub.deliveries, object)
		return
	}
	f.Title = "A share group will drop a record that it cannot get"
	fate := "The broker drops the record for the group at group.share.delivery.count.limit, which is 5 by default."
	if s.stub.deliveries >= defaultDeliveryLimit {
		f.Title, fate = "A share group may have dropped a record", fate+" Unless that is higher here, the group will not get the record again."
	}
	f.Evidence = fmt.Sprintf("The share group %s did not get the record of the stub at %s, whose delivery count is %d. %s %s",
		observe.Printable(s.Group), s.place(), s.stub.deliveries, object, fate)
	for i, o := range f.Options {
		f.Options[i] = o.noting("That helps only with records that the group has not dropped yet.")
	}
	f.Options = append(f.Options, step(inApplication, "have the producer send the record again"))
}
